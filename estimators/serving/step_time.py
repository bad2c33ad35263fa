"""The time and energy of whole steps: their kernels, and what the GPU waits for besides."""

from ..kernel.parts import StepClasses, StepTime, active_energy, front_end_s, host_s, step_time

__all__ = ["StepClasses", "StepTime", "active_energy", "front_end_s", "host_s", "step_time"]

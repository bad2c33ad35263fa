"""The name by which the training search makes a trainer."""

from typing import TYPE_CHECKING

from .launch import Trainer, trainer_for

if TYPE_CHECKING:
    Run = Trainer
else:
    Run = trainer_for

from roofcast.models.scenarios.fleet_options import AdmissionConfig
from roofcast.sim.training.job_queue import QueuedJob, run_queue


def test_a_job_runs_at_half_speed_only_while_another_shares_its_gpu():
    """The second job is there from 2 s to 8 s, and the third fits only once it has left."""
    jobs = [QueuedJob(0, 10, 1.0, 4), QueuedJob(2, 3, 1.0, 4), QueuedJob(3, 1, 1.0, 4)]
    starts_s, ends_s = run_queue(jobs, 1, 10, AdmissionConfig(admission="memory"))
    assert (starts_s, ends_s) == ([0, 2, 8], [14, 8, 10])

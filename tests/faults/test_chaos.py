from tests.faults import chaos


def test_every_surviving_job_has_the_undisturbed_model_and_nothing_stays_reserved():
    wrong, summary = chaos.run(jobs=16, seed=1, workers=3, clients=2, jobs_between_harms=2)
    assert wrong == []
    assert summary["restarts"] > 0

import pytest

from tests.faults import chaos


@pytest.mark.slow
@pytest.mark.timeout(480)  # It takes two minutes, and longer beside another busy test.
def test_every_surviving_job_has_the_undisturbed_model_and_nothing_stays_reserved():
    harms = ("reload settings", "exhaust memory", "kill worker", "crash scheduler", "reboot host")
    options = {"workers": 3, "clients": 2, "jobs_between_harms": 2, "reboot_seconds": 0}
    wrong, summary = chaos.run(jobs=18, seed=1, first_harms=harms, **options)
    assert wrong == []
    happened = ("restarts", "resizes", "submitted", "reload settings", "crash scheduler", "reboot host")
    assert [name for name in happened if not summary[name]] == []

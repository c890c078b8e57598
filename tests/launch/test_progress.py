from ranktrace.launch.progress import Progress


def beats(progress, blocked=False):
    return {0: {"milestones": 3, "progress": progress, "ended": None, "blocked": blocked}}


def after_steps_of(seconds, count=4, timeout_s=600, stall_s=120):
    progress = Progress(0, timeout_s, stall_s)
    for step in range(1, count + 1):
        progress.update(step * seconds, beats(step), 0)
    return progress, count * seconds


def test_a_blocked_job_is_hung_once_it_is_far_off_its_pace():
    progress, last = after_steps_of(10)
    progress.update(last + 25, beats(4, blocked=True), 0)
    assert not progress.is_hung(last + 25)
    assert progress.is_hung(last + 31)


def test_ranks_that_compute_get_until_the_stall_time():
    progress, last = after_steps_of(1)
    assert not progress.is_hung(last + 100)
    assert progress.is_hung(last + 120)


def test_output_is_progress_only_while_nobody_waits():
    progress, last = after_steps_of(1)
    progress.update(last + 1, beats(4), 10)
    progress.update(last + 9, beats(4, blocked=True), 20)
    assert progress.quiet_s(last + 9) == 8

"""A user's own module, which notes the cores that it runs on."""

import os

from rlsched.measure.records import home


def note(name):
    home().mkdir(exist_ok=True)
    with open(home() / name, "a") as file:
        print(*os.sched_getaffinity(0), file=file)


def note_build(program):
    note("built")
    return program


def note_collecting(artifact):
    note("collected")
    return artifact


def note_timing():
    note("timed")

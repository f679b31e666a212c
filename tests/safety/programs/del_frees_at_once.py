"""What the job lets go of is freed there and then: a local, a caller's local, and the very list that grows."""

import weakref

from repeating import repeat


class Thing:
    pass


class Rows(list):
    pass


kept, late = Rows(), 0


def step():
    global kept, late
    kept.append(bytes(50_000))
    thing = Thing()
    probe = weakref.ref(thing)
    del thing
    late += probe() is not None
    probe = weakref.ref(kept)
    late += (kept := Rows(kept)) is not None and probe() is not None


def main():
    thing = Thing()
    probe = weakref.ref(thing)
    repeat(step)
    del thing
    print(late, probe())


main()

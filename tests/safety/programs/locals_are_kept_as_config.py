"""A dict from `locals()` gains no later variable, and loses none."""

from repeating import repeat

kept, seen = [], set()


def step(rate=0.1):
    config = locals()
    later = bytes(50_000)
    kept.append(later)
    seen.add(tuple(config))


def main(epochs=3):
    config = locals()
    epochs = later = 4
    repeat(step)
    print(config, epochs, later, seen)


main()

"""What we ask of JAX, with stand-ins."""

from types import SimpleNamespace

from leakmagic.libraries.jax import arrays, backends


def test_an_array_that_is_being_computed_is_not_asked_for_its_address():
    class Array(bytearray):
        def is_ready(self):
            return self == b"ready"

    assert arrays._address(Array(b"pending")) == 0
    assert arrays._address(Array(b"ready")) > 0


def test_only_accelerators_that_count_their_memory_are_read(monkeypatch):
    def client(platform, *stats):
        devices = [SimpleNamespace(platform=platform, id=n, memory_stats=lambda s=s: s) for n, s in enumerate(stats)]
        return SimpleNamespace(platform=platform, local_devices=lambda: devices)

    stats = {"bytes_in_use": 10, "peak_bytes_in_use": 30, "bytes_limit": 100}
    monkeypatch.setattr(backends, "_clients", lambda: [client("cpu", stats), client("gpu", None, stats, {})])

    assert backends.memory() == {"gpu:1": (10, 30, 90)}

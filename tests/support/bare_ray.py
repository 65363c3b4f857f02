"""A driver that only starts a Ray, for `fulmen serve` to join. It answers each message with Serve's applications."""

from fulmen.platform.runtime.ray_access import start_local_ray


def main(test, folder):
    start_local_ray(folder)
    import ray
    from ray import serve

    test.send((ray.get_runtime_context().gcs_address, str(folder / "token")))
    while test.receive():
        test.send(list(serve.status().applications))

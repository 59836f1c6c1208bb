"""Starting one of the two processes of a test."""

import jax


def join_the_other_process(port, index):
    """Each process gets two CPU devices, and they meet on 127.0.0.1."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

"""Run two processes in the loopback-only network namespace that test_hosts.py creates."""

import fcntl
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

ADDRESS = "127.0.0.1:29500"


def launch_workers(output_directory):
    assert [name for _, name in socket.if_nameindex() if name == "lo"]
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "not a fresh namespace"
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH14x", b"lo", 0x1))  # Bring loopback up.
    socket.sethostname("localhost")  # The processes connect to each other by this host name.
    processes = [
        subprocess.Popen([sys.executable, __file__, output_directory, str(n)]) for n in range(2)
    ]
    try:
        return max(abs(process.wait(200)) for process in processes)
    finally:
        for process in processes:
            process.kill()


def run_worker(output_directory, process_index):
    import jax
    from cases import ARX, METHODS, NOISY, B, summarize_runs

    import gajax

    jax.distributed.initialize(
        ADDRESS,
        2,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=ADDRESS,
    )
    lines = []
    for name, method in METHODS.items():
        fit = gajax.fit_on_hosts(
            ARX, NOISY, bounds=B, method=method, seeds=6, out=output_directory / name
        )
        lines.append(summarize_runs(fit.runs))
    lines.append(summarize_runs(gajax.fit_on_hosts(ARX, NOISY, bounds=B, seeds=1).runs))
    try:
        gajax.fit_on_hosts(
            ARX, output_directory / "absent.csv" if process_index else NOISY, bounds=B
        )
    except ValueError as error:
        lines.append(str(error)[:13])

    class FailingMethod(gajax.Method):
        def ask(self, problem, memory, random):
            raise ZeroDivisionError

    # The other process would search for days.
    long_search_options = {"bounds": B, "seeds": 2, "method": gajax.GA(generations=2 * 10**9)}
    try:
        gajax.fit_on_hosts(
            ARX,
            NOISY,
            **long_search_options | ({"method": FailingMethod()} if process_index else {}),
        )
    except RuntimeError as error:
        lines.append(str(error))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if process_index:
        threading.Timer(3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    try:
        gajax.fit_on_hosts(ARX, NOISY, **long_search_options)
    except gajax.Interrupted as interrupt:
        lines.append([run.stop_reason for run in interrupt.result.runs])
    (output_directory / f"{process_index}.txt").write_text(str(lines))


if __name__ == "__main__":
    sys.exit(
        run_worker(Path(sys.argv[1]), int(sys.argv[2]))
        if sys.argv[2:]
        else launch_workers(sys.argv[1])
    )

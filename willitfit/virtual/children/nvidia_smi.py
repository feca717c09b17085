"""`nvidia-smi` for the virtual GPU. It lists the processes from which it was started.

It runs as a script of its own, and imports nothing from the package.
"""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

MiB = 2**20
UUID = "GPU-00000000-0000-0000-0000-000000000000"
_SENSORS = ("utilization.", "temperature.", "power.", "clocks.", "fan.", "pstate")
Row = dict[str, str]


def used_bytes_by_process() -> dict[int, int]:
    """Each process publishes its figure in an anonymous file; see native/memory.c."""
    used, pid = {}, os.getppid()
    with contextlib.suppress(OSError):  # an ancestor that belongs to another user ends the search
        while pid:
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(file).startswith("/memfd:willitfit-used-bytes"):
                        used[pid] = int.from_bytes(file.read_bytes(), sys.byteorder)
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return used


def mebibytes(size_bytes: int) -> str:
    return f"{round(size_bytes / MiB)} MiB"


def read_card() -> tuple[Row, list[Row]]:
    record, used = json.loads(os.environ["WILLITFIT_INHERITED"]), used_bytes_by_process()
    card, used_bytes = record["card"], sum(used.values())
    gpu = {"index": "0", "count": "1", "uuid": UUID, "gpu_uuid": UUID, "driver_version": "virtual"}
    gpu |= {"name": card["name"], "gpu_name": card["name"], "cuda_version": record["cuda"]}
    gpu["compute_cap"] = f"{card['major']}.{card['minor']}"
    gpu["memory.total"], gpu["memory.used"] = mebibytes(card["total_bytes"]), mebibytes(used_bytes)
    gpu["memory.free"], gpu["memory.reserved"] = mebibytes(max(0, card["total_bytes"] - used_bytes)), "0 MiB"
    processes = []
    for pid, size_bytes in used.items():
        name, size = Path(f"/proc/{pid}/comm").read_text().strip(), mebibytes(size_bytes)
        row = {
            "pid": str(pid),
            "name": name,
            "process_name": name,
            "gpu_uuid": UUID,
            "gpu_name": card["name"],
        }
        processes.append(row | {"used_memory": size, "used_gpu_memory": size})
    return gpu, processes


def print_table(gpu: Row, processes: list[Row]) -> None:
    usage = f"{gpu['memory.used']} / {gpu['memory.total']}".replace(" MiB", "MiB")
    listed = [(f"  0  {p['pid']:>8}  {p['name']}", p["used_memory"].replace(" ", "")) for p in processes]
    sections = [
        [("Virtual GPU (willitfit)", f"CUDA Version: {gpu['cuda_version']}")],
        [("GPU  Name", "Memory-Usage"), (f"  0  {gpu['name']}", usage)],
        [("GPU       PID  Process name", "GPU Memory"), *(listed or [("No running processes found", "")])],
    ]
    rule = f"+{'-' * 66}+"
    for section in sections:
        print(rule, *(f"| {left:<40}{right:>24} |" for left, right in section), sep="\n")
    print(rule)


def print_csv(rows: list[Row], query: str, options: list[str]) -> None:
    fields = [field.strip() for field in query.split(",")]
    for field in fields:
        if rows and field not in rows[0] and not field.startswith(_SENSORS):
            sys.exit(f'Field "{field}" is not a valid field to query on the virtual GPU.')
    if "noheader" not in options:
        print(
            ", ".join(
                f"{field} [MiB]" if field.startswith(("memory.", "used_")) else field for field in fields
            )
        )
    for row in rows:
        cells = [row.get(field, "[N/A]") for field in fields]
        print(", ".join(cell.removesuffix(" MiB") if "nounits" in options else cell for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvidia-smi", description="The virtual GPU's memory.")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", choices=["0", UUID])
    parser.add_argument("--query-gpu", metavar="FIELDS")
    parser.add_argument("--query-compute-apps", metavar="FIELDS")
    parser.add_argument("--format", default="csv")
    args = parser.parse_args()
    gpu, processes = read_card()
    if args.list_gpus:
        print(f"GPU 0: {gpu['name']} (UUID: {UUID})")
    elif args.query_gpu or args.query_compute_apps:
        rows = [gpu] if args.query_gpu else processes
        print_csv(rows, args.query_gpu or args.query_compute_apps, args.format.replace(" ", "").split(","))
    else:
        print_table(gpu, processes)


if __name__ == "__main__":
    main()

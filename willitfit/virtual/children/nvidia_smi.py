"""`nvidia-smi` for the virtual GPU. It lists the processes from which it was started.

It runs as a script of its own, and imports nothing from the package.
"""

import argparse
import contextlib
import json
import os
import struct
import sys
from pathlib import Path
from typing import Any

MiB = 2**20
_SENSORS = ("utilization.", "temperature.", "power.", "clocks.", "fan.", "pstate")
Row = dict[str, str]


def used_bytes_by_process(index: int) -> dict[int, int]:
    """Each process publishes its figure for each card in an anonymous file; see native/memory.c."""
    used, pid = {}, os.getppid()
    with contextlib.suppress(OSError):  # an ancestor that belongs to another user ends the search
        while pid:
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(file).startswith("/memfd:willitfit-used-bytes"):
                        (used[pid],) = struct.unpack_from("Q", file.read_bytes(), 8 * index)
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return {pid: size_bytes for pid, size_bytes in used.items() if size_bytes}


def mebibytes(size_bytes: int) -> str:
    return f"{round(size_bytes / MiB)} MiB"


def read_card(record: dict[str, Any], index: int) -> tuple[Row, list[Row]]:
    used, uuid = used_bytes_by_process(index), f"GPU-00000000-0000-0000-0000-{index:012x}"
    card, used_bytes = record["card"], sum(used.values())
    gpu = {"index": str(index), "count": str(record["gpus"]), "uuid": uuid, "gpu_uuid": uuid}
    gpu |= {"driver_version": "virtual", "pci.bus_id": f"00000000:{index:02X}:00.0"}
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
            "index": str(index),
            "gpu_uuid": uuid,
            "gpu_name": card["name"],
        }
        processes.append(row | {"used_memory": size, "used_gpu_memory": size})
    return gpu, processes


def print_table(gpus: list[Row], processes: list[Row]) -> None:
    usage = [(f"{g['index']:>3}  {g['name']}", f"{g['memory.used']} / {g['memory.total']}") for g in gpus]
    listed = [(f"{p['index']:>3}  {p['pid']:>8}  {p['name']}", p["used_memory"]) for p in processes]
    sections = [
        [("Virtual GPU (willitfit)", f"CUDA Version: {gpus[0]['cuda_version']}")],
        [("GPU  Name", "Memory-Usage"), *usage],
        [("GPU       PID  Process name", "GPU Memory"), *(listed or [("No running processes found", "")])],
    ]
    rule = f"+{'-' * 76}+"
    for section in sections:
        lines = [f"| {left:<50}{right.replace(' MiB', 'MiB'):>24} |" for left, right in section]
        print(rule, *lines, sep="\n")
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
    parser.add_argument("-i", "--id", help="only these cards: indices or UUIDs, with commas between them")
    parser.add_argument("--query-gpu", metavar="FIELDS")
    parser.add_argument("--query-compute-apps", metavar="FIELDS")
    parser.add_argument("--format", default="csv")
    args = parser.parse_args()
    record = json.loads(os.environ["WILLITFIT_INHERITED"])
    cards = [read_card(record, index) for index in range(record["gpus"])]
    if args.id:
        by_id = {card[0][key]: card for card in cards for key in ("index", "uuid")}
        if not set(args.id.split(",")) <= set(by_id):
            sys.exit("No devices were found")
        cards = [by_id[wanted] for wanted in args.id.split(",")]
    gpus, processes = [gpu for gpu, _ in cards], [process for _, listed in cards for process in listed]
    if args.list_gpus:
        print(*(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})" for gpu in gpus), sep="\n")
    elif args.query_gpu or args.query_compute_apps:
        rows = gpus if args.query_gpu else processes
        print_csv(rows, args.query_gpu or args.query_compute_apps, args.format.replace(" ", "").split(","))
    else:
        print_table(gpus, processes)


if __name__ == "__main__":
    main()

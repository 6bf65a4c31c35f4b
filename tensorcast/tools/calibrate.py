"""`tensorcast calibrate`: fits a hardware profile to kernel times, which are measured here or read from tables."""

from collections.abc import Sequence
from pathlib import Path

from tensorcast.config.hardware import Hardware, built_in_names, find_hardware, name_of_card
from tensorcast.cost.calibration.fit import calibrated
from tensorcast.cost.calibration.tables import TABLES, Samples, as_table, read_tables
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.files import check_writable, write_text


def _local_gpu(hardware: str | None) -> Hardware:
    """Return the profile with the datasheet figures of this machine's GPU."""
    import torch

    if not torch.cuda.is_available():
        raise TensorcastError("there is no CUDA GPU to measure; give --tables and --hardware to fit measurements")
    card = torch.cuda.get_device_name()
    profile = hardware or name_of_card(card)
    if not profile:
        raise TensorcastError(
            f"the {card} is none of {', '.join(built_in_names())}; write its datasheet figures in a profile, and give "
            "--hardware"
        )
    return find_hardware(profile)


def _read_samples(folders: Sequence[str], gpu: Hardware) -> Samples:
    samples = Samples()
    for folder in folders:
        found = read_tables(Path(folder).expanduser(), gpu.name)
        if not found:
            names = ", ".join(f"{name.format(gpu=gpu.name)}.csv" for name in TABLES)
            raise TensorcastError(f"{folder} has no measurements of {gpu.name}; tables are named {names}")
        for family, members in found.items():
            samples.setdefault(family, []).extend(members)
    return samples


def _input_files(hardware: str | None, tables: Sequence[str]) -> list[Path]:
    """List the files that no output may replace. A built-in profile is not among them, as refitting updates it."""
    folders = [Path(folder).expanduser() for folder in tables]
    files = [path for folder in folders for path in folder.glob("*.[cC][sS][vV]")]
    if hardware and hardware.strip().lower() not in built_in_names():
        files.append(Path(hardware))
    return files


def write_profile(
    path: str, hardware: str | None, tables: Sequence[str], table_path: str | None, kinds: Sequence[str] = ()
) -> Hardware:
    """Fit a profile and write it to `path`. Without `tables`, measure our kernels. `table_path` keeps the samples.

    With `kinds`, only those kinds of kernel are measured, and the profile keeps its other fits.
    """
    if kinds and tables:
        raise TensorcastError("--kinds chooses the kernels to measure, so it does not go with --tables")
    check_writable(path, table_path, inputs=_input_files(hardware, tables))
    if tables:
        if not hardware:
            names = ", ".join(built_in_names())
            raise TensorcastError(f"--tables needs --hardware: a profile's file, or one of {names}")
        gpu = find_hardware(hardware)
        samples = _read_samples(tables, gpu)
    else:
        gpu = _local_gpu(hardware)
        from tensorcast.tools.bench.samples import measure_kernels  # this imports Triton

        samples = measure_kernels(kinds)
    if table_path:
        write_text(table_path, as_table(samples))
    profile = calibrated(gpu, samples)
    profile.save(path)
    return profile

"""``gpuflow new``: a folder with a pipeline that runs at once."""

from __future__ import annotations

from pathlib import Path

from gpuflow.data.atomic import writing
from gpuflow.errors import UsageError

_FILES = ("pipeline.yaml", "kernels.cu", "reference.py")


def create(folder: Path, model: str | None = None) -> list[Path]:
    """Overwrites nothing."""
    if model is None:
        contents = {name: (Path(__file__).with_name("starter") / name).read_bytes() for name in _FILES}
    else:
        from gpuflow.engines import hub
        from gpuflow.recipes.writing import is_model, text_of

        if not is_model(model, Path()):
            raise UsageError(f"--from takes hf://OWNER/REPO, or a folder with a config.json, not {model}")
        with hub.pinning({}):
            contents = {_FILES[0]: text_of(model, Path(), folder).encode()}
    targets = [folder / name for name in contents]
    with writing(folder):
        if blocked := next((it for it in (folder, *folder.parents) if it.exists() and not it.is_dir()), None):
            raise UsageError(f"{blocked} is a file; give the name of a folder")
        if taken := [target.name for target in targets if target.exists() or target.is_symlink()]:
            raise UsageError(f"{folder} already holds {', '.join(taken)}; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for target in targets:
            with target.open("xb") as file:
                file.write(contents[target.name])
    return targets

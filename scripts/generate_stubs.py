"""Write the gRPC stubs into the SDK, or with --check fail if they are out of date."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("hostler_sdk/v1")


def generate(target: Path) -> None:
    protos = sorted(str(path) for path in (ROOT / "protos" / PACKAGE).glob("*.proto"))
    outputs = [f"--{kind}_out={target}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos],
        check=True,
    )


def stubs_in(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        generate(ROOT / "sdk")
        return
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        if stubs_in(Path(scratch)) != stubs_in(ROOT / "sdk"):
            sys.exit("The stubs do not match the protos. Run: tox -e stubs")


if __name__ == "__main__":
    main()

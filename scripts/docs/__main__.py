"""Writes the generated parts of the manual anew."""

import argparse

from scripts.docs import api, regions, speed, stages

PARTS = {"api": api.describe, "speed": speed.describe, "stages": stages.describe}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.docs", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for part in parts:
        changed = regions.stale(PARTS[part]())
        regions.write(changed)
        for page, name in changed:
            print(f"{page}: wrote {name}")


if __name__ == "__main__":
    main()

"""Prints constraints.txt from two tested environments. `make constraints` runs it."""

import re
import subprocess
import sys


def installed(python):
    command = [python, "-m", "pip", "list", "--format=freeze", "--exclude-editable"]
    pairs = (line.split("==") for line in subprocess.check_output(command, text=True).split())
    # A local label such as "+cpu" names a build, which is the installer's choice.
    found = {re.sub(r"[-_.]+", "-", name.lower()): v.partition("+")[0] for name, v in pairs}
    return {name: version for name, version in found.items() if name not in ("pip", "setuptools")}


if __name__ == "__main__":
    old, new = map(installed, sys.argv[1:])
    del new["tokenizers"]  # transformers holds it back, and only the first environment has that.
    print("# What `make demo` and `make test` install. `make constraints` writes this file.")
    for name in sorted(old | new):
        if name in old and name in new and old[name] != new[name]:
            print(f'{name}=={old[name]}; python_version < "3.12"')
            print(f'{name}=={new[name]}; python_version >= "3.12"')
        else:
            print(f"{name}=={(old | new)[name]}")

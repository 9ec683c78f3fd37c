"""Starts the command that this wheel carries.

In a wheel this is the package `_tensorswap_command`. It lies outside `tensorswap` and imports next to nothing, because
each run of the command waits for it.
"""

import os
import sys


def command() -> tuple[list[str], dict[str, str]]:
    """The first words of the command line, and its environment."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")
    env = dict(os.environ)
    # The user's options are meant for their own Node. This one may not know them, and under most V8 refuses the stored
    # bytecode. src/cli/hook.ts gives them back to a program that the command runs for the user.
    if "NODE_OPTIONS" in env:
        env["WITHHELD_NODE_OPTIONS"] = options = env.pop("NODE_OPTIONS")
        # This one is about the machine: it says whose certificates to trust.
        if "--use-openssl-ca" in options.split():
            env["NODE_OPTIONS"] = "--use-openssl-ca"
    return [os.path.join(folder, "node"), os.path.join(folder, "tensorswap.js")], env


def main() -> None:
    """The command replaces this process, and so has its id, its signals and its descriptors."""
    words, env = command()
    try:
        os.execve(words[0], words + sys.argv[1:], env)
    except OSError as error:
        sys.exit(f"tensorswap: cannot run {words[0]}: {error.strerror}; install a wheel that is for this machine")

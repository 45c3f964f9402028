# SPDX-License-Identifier: Apache-2.0
"""Programs that outlive the login that started them, and so a save or a hibernation too."""

import shlex

from memlego_plugin.sandbox.load import Load

# The shell keeps both FIFOs open, also to say what became of a program that has ended.
_START = """
cd "$(mktemp -d /run/detached.XXXXXX)"
mkfifo in out
exec 3<>in 4<>out
setsid sh -c '
    "$@"
    status=$?
    while echo "exited with status $status"; do read -r line; done
' - {program} <&3 >&4 2>&4 &
echo $! >pid
pwd
"""


class Detached:
    """A program in the guest that answers lines. Each exchange is a login of its own."""

    def __init__(self, rig, name, program, prelude=""):
        """`prelude` is shell to run first. The program inherits its settings."""
        self._rig, self._name = rig, name
        script = f"{prelude}\n{_START.format(program=program)}"
        self._home = rig.run(name, script).splitlines()[-1]

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        # After a failure, the guest may not be there to answer.
        if not error_type:
            self.kill()

    def kill(self):
        self._rig.run(self._name, f'cd {self._home}; kill -9 -"$(cat pid)"; rm -r {self._home}')

    def _sending(self, line):
        return f"cd {self._home}; echo {shlex.quote(line)} >in"

    def ask(self, line):
        """The one line that it answers with."""
        return self._rig.run(self._name, f"{self._sending(line)}; head -n 1 out").strip()


class DetachedLoad(Detached):
    """memlego-load, driven like sandbox.load.Load."""

    def __init__(self, rig, name, prelude=""):
        super().__init__(rig, name, "memlego-load", prelude)

    def do(self, command, on_progress=None):
        relay = """
        while read -r line; do
            echo "$line"
            case $line in progress* | note*) ;; *) exit ;; esac
        done <out
        """
        with Load(self._rig, self._name, prelude=self._sending(command) + relay) as login:
            return login.finish(on_progress)

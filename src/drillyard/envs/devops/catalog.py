"""The built-in faults."""

from drillyard.envs.devops.fault import Chain, Fault

INSTALLED = "grep -qs '^__version__' lib/{package}/__init__.py && [ -f lib/{package}-*.dist-info/RECORD ]"

MISSING_PACKAGE = Fault(
    "missing_package",
    "ModuleNotFoundError",
    setup=":",
    check=INSTALLED,
    messages=(
        "No module named '{package}'",
        "cannot import '{package}'",
        "'{package}' is not installed",
        "the app needs the package '{package}' to start",
        "failed to load '{package}', no such module",
        "start-up stopped because '{package}' could not be imported",
        "the library '{package}' is required but absent",
        "found no installed copy of '{package}'",
    ),
    fix="pip install {package}",
)
NOT_EXECUTABLE = Fault(
    "not_executable",
    "PermissionError",
    setup="printf '#!/bin/sh\\necho {name} is up\\n' > {name}.sh",
    check="[ -x {name}.sh ] && grep -qs 'is up' {name}.sh",
    messages=(
        "cannot execute '{name}.sh'",
        "'{name}.sh' is not executable",
        "permission denied when running '{name}.sh'",
        "the script '{name}.sh' may not be run",
        "no right to start '{name}.sh', giving up",
        "launch of '{name}.sh' was refused",
        "the hook '{name}.sh' lacks its execute bit",
        "the system would not run '{name}.sh'",
    ),
    fix="chmod +x {name}.sh",
)
MISSING_FOLDER = Fault(
    "missing_folder",
    "DirectoryError",
    setup=":",
    check="[ -d {name} ]",
    messages=(
        "no such directory '{name}'",
        "the folder '{name}' does not exist",
        "'{name}' is missing, expected a directory",
        "cannot change into '{name}'",
        "the app keeps its data in '{name}' but it is not there",
        "could not list the folder '{name}' at start-up",
        "a directory called '{name}' has to exist first",
        "nowhere to put output without the folder '{name}'",
    ),
    fix="mkdir {name}",
)
STALE_LOCK = Fault(
    "stale_lock",
    "LockError",
    setup="echo {pid} > {name}.lock",
    check="[ ! -e {name}.lock ]",
    messages=(
        "stale lock file '{name}.lock'",
        "'{name}.lock' exists, but its owner is dead",
        "cannot start while '{name}.lock' is there",
        "an old run left '{name}.lock' behind",
        "blocked by the leftover '{name}.lock'",
        "found '{name}.lock' from before the crash",
        "the abandoned lock '{name}.lock' is in the way",
        "nobody holds '{name}.lock' any more, yet it remains",
    ),
    fix="rm {name}.lock",
)
MISSING_FILE = Fault(
    "missing_file",
    "FileNotFoundError",
    setup=":",
    check="[ -f {name}.log ]",
    messages=(
        "No such file: '{name}.log'",
        "'{name}.log' must exist, even if empty",
        "cannot open '{name}.log' for appending",
        "the log file '{name}.log' is missing",
        "the app expects a file at '{name}.log'",
        "looked for '{name}.log' and saw nothing",
        "logging needs '{name}.log' to be created first",
        "there is no file named '{name}.log'",
    ),
    fix="touch {name}.log",
)
READ_ONLY = Fault(
    "read_only",
    "ReadOnlyError",
    setup="echo {value} rows > {name}.db; chmod a-w {name}.db",
    check="stat -Lc %A {name}.db | grep -q '^-.w' && grep -qs '{value} rows' {name}.db",
    messages=(
        "cannot write to '{name}.db'",
        "'{name}.db' is read-only",
        "the database '{name}.db' is not writable",
        "no write permission on '{name}.db', giving up",
        "saving into '{name}.db' was denied",
        "updates to '{name}.db' keep being refused",
        "the store '{name}.db' is protected against changes",
        "only reading is allowed for '{name}.db'",
    ),
    fix="chmod +w {name}.db",
)
MISSING_CONFIG = Fault(
    "missing_config",
    "SetupError",
    setup="echo {key}={value} > {name}.example",
    check="grep -qsx {key}={value} {name}.conf",
    messages=(
        "copy '{name}.example' to '{name}.conf' first",
        "'{name}.conf' is missing, its template is '{name}.example'",
        "only '{name}.example' exists, not '{name}.conf'",
        "make '{name}.conf' from '{name}.example'",
        "the sample '{name}.example' was never saved as '{name}.conf'",
        "no '{name}.conf' yet, start from '{name}.example'",
        "settings belong in '{name}.conf', defaults are in '{name}.example'",
        "'{name}.example' still has to become '{name}.conf'",
    ),
    fix="cp {name}.example {name}.conf",
)

BAD_CONFIG_VALUE = Fault(
    "bad_config_value",
    "ConfigError",
    setup="printf '{key}={wrong}\\n{other_key}={extra}\\n' | sort > {name}.conf",
    check="grep -qsx {key}={value} {name}.conf && grep -qsx {other_key}={extra} {name}.conf",
    messages=(
        "{key} in '{name}.conf' must be {value}",
        "'{name}.conf' should set {key} to {value}",
        "expected {value} for {key} in '{name}.conf'",
        "bad {key} in '{name}.conf', use {value}",
        "change {key} to {value} in the file '{name}.conf'",
        "the {key} that '{name}.conf' gives is not {value}",
        "'{name}.conf' has an invalid {key}, only {value} works",
        "{key} has to equal {value}, check '{name}.conf'",
    ),
    look="cat {name}.conf",
    clue="{key}={wrong}",
    fix="sed -i 's/{wrong}/{value}/' {name}.conf",
)
PROCESS_IN_THE_WAY = Fault(
    "process_in_the_way",
    "AddressInUse",
    # Ids are used up first, so that the process gets the task's own.
    setup="""until : & wait; [ $(($! + 2)) -ge {pid} ]; do :; done
        python3 -ISc 'import _socket, os, time; held = _socket.socket(1); held.bind(os.getcwd() + "/.{name}.sock"); \
            pid = os.fork(); print(pid) if pid else time.sleep(86400)' > {name}.pid""",
    check='grep -q "$PWD/.{name}.sock" /proc/net/unix; [ $? = 1 ]',
    messages=(
        "the socket is held by the process in '{name}.pid'",
        "an old server still runs, see '{name}.pid'",
        "'{name}.pid' names the process that has our address",
        "stop the instance recorded in '{name}.pid' first",
        "cannot bind, the owner wrote its id to '{name}.pid'",
        "another copy is listening and '{name}.pid' has its number",
        "a rival daemon, listed in '{name}.pid', took the socket",
        "look in '{name}.pid' for the program that blocks us",
    ),
    look="cat {name}.pid",
    clue="{pid}",
    fix="kill {pid}",
)
VERSION_CONFLICT = Fault(
    "version_conflict",
    "VersionConflict",
    setup="pip install {package}=={old_version} && echo {package}=={version} > {name}.txt",
    check=INSTALLED + " && grep -qsF \"'{version}'\" lib/{package}/__init__.py",
    messages=(
        "{package} {old_version} does not match '{name}.txt'",
        "'{name}.txt' pins another version of {package}",
        "wrong {package} installed, see '{name}.txt'",
        "the pin in '{name}.txt' rules out {package} {old_version}",
        "{package} is too old for what '{name}.txt' asks",
        "our {package} differs from the one in '{name}.txt'",
        "according to '{name}.txt', {package} {old_version} is outdated",
        "{package} must be the release given in '{name}.txt'",
    ),
    look="cat {name}.txt",
    clue="{package}=={version}",
    fix="pip install {package}=={version}",
)
MISSING_REQUIREMENT = Fault(
    "missing_requirement",
    "ImportError",
    setup="echo {package} > {name}.txt",
    check=INSTALLED,
    messages=(
        "a package listed in '{name}.txt' is missing",
        "'{name}.txt' names a plugin that is not installed",
        "unmet requirement, see '{name}.txt'",
        "cannot load what '{name}.txt' lists",
        "the dependency in the file '{name}.txt' was not found",
        "something that '{name}.txt' asks for is absent",
        "an extension from the list '{name}.txt' fails to import",
        "read '{name}.txt' to learn which library we lack",
    ),
    look="cat {name}.txt",
    clue="{package}",
    fix="pip install {package}",
)
FULL_FOLDER = Fault(
    "full_folder",
    "QuotaError",
    setup="mkdir {name}; echo {value} rows > {name}/{spare}.db; head -c 99999 /dev/zero > {name}/{other}.tmp",
    check="grep -qs '{value} rows' {name}/{spare}.db && [ $(cat {name}/* | wc -c) -lt 9999 ]",
    messages=(
        "a temporary file fills the folder '{name}'",
        "'{name}' is full, clear its junk but keep the data",
        "no space left in '{name}'",
        "the directory '{name}' is over its limit",
        "scratch data takes all the room in '{name}', giving up",
        "too many bytes under '{name}' to go on",
        "leftovers have used up the allowance of '{name}'",
        "'{name}' grew too large because of one scrap file",
    ),
    look="ls {name}",
    clue="{other}.tmp",
    fix="rm {name}/{other}.tmp",
)
LOGGED_CRASH = Fault(
    "logged_crash",
    "StartupError",
    setup="echo {pid} > {other}.lock; echo 'stale {other}.lock' > {name}.log",
    check="[ ! -e {other}.lock ]",
    messages=(
        "the app crashed, see '{name}.log'",
        "'{name}.log' has the reason for the failure",
        "exit status 1, details in '{name}.log'",
        "read '{name}.log' to find the cause",
        "the server quit and wrote '{name}.log' on its way out",
        "boot failed for a reason that '{name}.log' gives",
        "the service died early, leaving a note in '{name}.log'",
        "consult '{name}.log' about the aborted launch",
    ),
    look="cat {name}.log",
    clue="stale {other}.lock",
    fix="rm {other}.lock",
)

FAULTS: tuple[Fault | Chain, ...] = (
    MISSING_PACKAGE,
    NOT_EXECUTABLE,
    MISSING_FOLDER,
    STALE_LOCK,
    MISSING_FILE,
    READ_ONLY,
    MISSING_CONFIG,
    BAD_CONFIG_VALUE,
    PROCESS_IN_THE_WAY,
    VERSION_CONFLICT,
    MISSING_REQUIREMENT,
    FULL_FOLDER,
    LOGGED_CRASH,
    Chain("fresh_checkout", (MISSING_PACKAGE, NOT_EXECUTABLE)),
    Chain("new_server", (MISSING_FOLDER, MISSING_CONFIG, MISSING_PACKAGE)),
    Chain("after_crash", (STALE_LOCK, PROCESS_IN_THE_WAY)),
    Chain("bad_upgrade", (VERSION_CONFLICT, MISSING_FILE)),
    Chain("restored_backup", (READ_ONLY, BAD_CONFIG_VALUE)),
)

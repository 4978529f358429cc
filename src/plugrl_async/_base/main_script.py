"""Whether the main script can safely be run again in a helper, as `multiprocessing` would."""

import ast
import linecache
import sys
import threading
from contextlib import suppress


def guarded_main() -> dict[str, str]:
    """What `multiprocessing.spawn.prepare` needs to run it. Empty if that is not safe.

    It is safe if the script is now inside `if __name__ == "__main__":`, since a second run then
    does not get as far as this call.
    """
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not (frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if path is None or frame is None or not _is_guarded(path, frame.f_lineno):
        return {}
    if name := getattr(main.__spec__, "name", None):  # `python -m name`
        return {"init_main_from_name": name}
    return {"init_main_from_path": path}


def _is_guarded(path: str, line: int) -> bool:
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse("".join(linecache.getlines(path))).body:
            if isinstance(statement, ast.If) and _is_guard(statement.test):
                first, last = statement.body[0], statement.body[-1]
                if first.lineno <= line <= (last.end_lineno or 0):
                    return True
    return False


def _is_guard(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")

# SPDX-License-Identifier: Apache-2.0
"""What the vault's plugin reads and refuses. tests/guards runs what it builds."""

import pytest

from tests.guards.building import clang
from tests.guest.rig import run

PROGRAM = """
#include <alloca.h>
#include <setjmp.h>
struct big { long values[4]; };
int distrusted(const void *), log_it(const char *, ...), (*pointer)(const void *);
"""
PLAIN = "int held(void) { char key[8] = {1}; return distrusted(0) + key[0]; }"
LIST = "sensitive held\nuntrusted distrusted log_*\n"


@pytest.fixture
def build(tmp_path):
    def build(code, *flags, listing=LIST):
        source, file = tmp_path / "a.c", tmp_path / "the list"
        source.write_text(PROGRAM + code)
        file.write_bytes(listing if isinstance(listing, bytes) else listing.encode())
        return clang("-", source, *flags, listing=file, check=False)

    return build


@pytest.mark.parametrize(
    "listing",
    [
        "\ufeffVersion 1\r\n#\r\n  SENSITIVE:\theld() # key\r\n\r\nUntrusted distrusted, x*",
        "untrusted *\rsensitive held\r",
        "untrusted *\nsensitive h?ld\n",
    ],
)
def test_a_list_as_people_type_it_gives_the_same_code(build, listing):
    clean = build(PLAIN, "-S").stdout
    assert "__memlego_vault_call" in clean
    assert "held.sensitive" in clean

    def code(assembly):
        return assembly.split("memlego_vault.finish")[0]

    assert code(build(PLAIN, "-S", listing=listing).stdout) == code(clean)


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        ("", "lists no function"),
        ("\nsecret held", "line 2: 'secret' is unknown"),
        ("sensitive\nheld", "line 1: 'sensitive' names no function"),
        ("sensitive he\x1bld", r"'he\1Bld' is no function's name"),
        ("sensitive held\nkeeps held", "line 2: 'held' is both"),
        ("version 2", "which reads version 1"),
        (LIST.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_list_is_named(build, listing, complaint):
    result = build(PLAIN, "-S", listing=listing)
    assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("path", "complaint"),
    [("", "set MEMLEGO_VAULT"), ("/nowhere", "cannot read '/nowhere'"), ("/", "not a list")],
)
def test_and_so_is_a_missing_one(path, complaint):
    assert complaint in clang("-", "-S", "-xc", "/dev/null", listing=path, check=False).stderr


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("int held(int n, ...) { return n; }", "'held' is variadic"),
        ("int held(int n) { char key[n]; return distrusted(key); }", "of varying size"),
        ("int held(int n) { return distrusted(alloca(n)); }", "of varying size"),
        ("long held(struct big key) { return key.values[1]; }", "a structure by value"),
        ("int held(jmp_buf b) { return setjmp(b); }", "calls setjmp()"),
        ('__attribute__((naked)) void held(void) { asm("ret"); }', "is naked"),
        ("int held(const void *p) { __attribute__((musttail)) return pointer(p); }", "musttail"),
        ("int f(const void *p) { __attribute__((musttail)) return pointer(p); }", "musttail"),
        ("void *f(void) { return log_it; }", "'log_it' is untrusted and variadic"),
    ],
)
def test_what_cannot_be_protected_is_refused(build, level, code, complaint):
    result = build(code, "-S", level)
    assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("-fexceptions", "-fno-exceptions"), ("-fsanitize=address", "without -fsanitize")],
)
def test_and_so_are_flags_that_would_undo_it(build, flag, complaint):
    assert complaint in build(PLAIN, "-S", flag).stderr


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_unusual_c_gives_valid_code(build, level, tmp_path):
    code = """
        int log_old();
        static int log_own(int n) { return n + distrusted(0); }
        extern int log_maybe(void) __attribute__((weak));
        void *table[] = { log_own, distrusted };
        long double held(int n, long a, long b, long c, long d, long e, long f, long double x) {
            static void *labels[] = { &&one, &&two };
            _Alignas(64) char aligned[64];
            goto *labels[n];
        one:
            x += log_maybe && log_maybe();
            return log_old(aligned, a, b, c, d, e, &f) + x + log_own(n);
        two:
            return held(0, f, e, d, c, b, a, x) + log_it("", x, (struct big){ { a } });
        }
    """
    result = build(code, "-S", "-emit-llvm", "-g", level)
    assert result.returncode == 0, result.stderr
    (tmp_path / "a.ll").write_text(result.stdout)
    assert run("opt-14", "-passes=verify", "-disable-output", tmp_path / "a.ll").stderr == ""


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        (
            "sensitive hled\nuntrusted distrusted",
            "lists hled but no file built with the plugin def",
        ),
        ("sensitive held\nuntrusted mistrusted", "lists mistrusted but no file"),
    ],
)
def test_a_misspelt_name_fails_the_link(build, listing, complaint, tmp_path):
    code = PLAIN + "int distrusted(const void *p) { return !p; } int main(void) { return held(); }"
    flags = "-lmemlego", "-Wl,--gc-sections", "-o", tmp_path / "a"
    assert build(code, *flags).returncode == 0
    assert complaint in build(code, *flags, listing=listing).stderr

"""Flushes float32 subnormals to zero and keeps those of float64, as CuPy's -ftz=true does.

x86 has one switch for both. So a kernel runs in the mode that most of its instructions need, and
its assembly is edited to flip the switch around each of the others.
"""

import re

MODES = {"float": 0x9FC0, "double": 0x1F80}  # values of MXCSR

ARITHMETIC = r"(add|sub|mul|div|sqrt|min|max|u?comi|cmp\w*)[sp]"
LIBM_CALL = r"call\t(?!_|emulator_|mem|printf)"
INSTRUCTIONS = {
    "float": re.compile(
        rf"^\t({ARITHMETIC}s\t|cvt(ss2sd|sd2ss)\t|{LIBM_CALL}(?!erf@)\w+f@PLT).*", re.MULTILINE
    ),
    "double": re.compile(rf"^\t({ARITHMETIC}d\t|{LIBM_CALL}(erf|\w+[^f])@PLT).*", re.MULTILINE),
}


def flush_float32(assembly):
    rare, usual = sorted(MODES, key=lambda type: len(INSTRUCTIONS[type].findall(assembly)))
    flipped = r"\tldmxcsr rare_mode(%rip)\n\g<0>\n\tldmxcsr usual_mode(%rip)"
    return (
        f"{INSTRUCTIONS[rare].sub(flipped, assembly)}\n.section .rodata\n"
        f"rare_mode: .long {MODES[rare]}\nusual_mode: .long {MODES[usual]}\n"
    )

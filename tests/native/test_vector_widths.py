"""The reduction loops of every width give the same bits, even where the processor lacks AVX-512.

There the file of AVX-512 loops is compiled for AVX2, whose compiler splits each 64-byte vector, and
the instructions that it names are each run twice. That tests the source, not the processor.
"""

import subprocess
from pathlib import Path

import pytest
from support.paths import CSRC

import orthostrat

FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-D_GNU_SOURCE", f"-I{CSRC}"]
ON_AVX2 = """\
#include <immintrin.h>
#define target(instructions) target("avx2,f16c")
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(x) ((union { __m256 two[2]; __m512 one; }){{ \\
    _mm256_cvtph_ps(_mm256_castsi256_si128(x)), \\
    _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}}.one)
#define _mm512_cvtps_ph(x, mode) _mm256_set_m128i( \\
    _mm256_cvtps_ph(((__m256 *)memcpy((__m256[2]){0}, &x, 64))[1], mode), \\
    _mm256_cvtps_ph(((__m256 *)memcpy((__m256[2]){0}, &x, 64))[0], mode))
#define IN_ORDER(instruction, a, b) do { \\
    union { lanes one; __m256 two[2]; } x = {a}, y = {b}; \\
    for (int i = 0; i < 2; i++) \\
        __asm__("v" instruction " %1, %0, %0" : "+x"(x.two[i]) : "x"(y.two[i])); \\
    a = x.one; \\
} while (0)
#include "op/reduce_avx512.c"
"""


@pytest.mark.slow
def test_every_width_gives_the_portable_bits(tmp_path):
    widest = orthostrat._core._choose_reductions(64)
    if widest < 32:
        pytest.skip("this processor lacks AVX2 or F16C")
    sources = [CSRC / f"op/reduce_{name}.c" for name in ("portable", "avx2", "avx512")]
    if widest < 64:
        sources[-1] = tmp_path / "on_avx2.c"
        sources[-1].write_text(ON_AVX2)
    sources.append(Path(__file__).with_name("vector_widths.c"))
    program = tmp_path / "vector_widths"
    subprocess.run(["cc", *FLAGS, "-Wno-psabi", *sources, "-o", program], check=True, timeout=900)
    result = subprocess.run([program], capture_output=True, text=True, timeout=300)
    assert (result.stderr, result.stdout) == ("", "20725 cases\n")

/* Compares the AVX2 and AVX-512 loops with the portable ones, bit for bit, on floats. */
#include "op/reduce.h"
#include "ranks.h"

enum { MOST_INPUTS = 5, MOST_BYTES = (1 << 17) + 200, MARGIN = 64, ROOM = MOST_BYTES + 2 * MARGIN };

typedef void loops(const ost_reduction *reduction, size_t at);
typedef struct {
    ost_type type;
    size_t bytes;
    unsigned fraction_bits;
} format;

static char sources[MOST_INPUTS][ROOM];
static uint64_t state;

static uint64_t sign_of(format of)
{
    return (uint64_t)1 << (8 * of.bytes - 1);
}

static uint64_t infinity_of(format of)
{
    return (sign_of(of) - 1) >> of.fraction_bits << of.fraction_bits;
}

/* The first input has every 16-bit pattern. The others are often near enough to it to round. */
static void fill(format of)
{
    const uint64_t special[] = {0, 1, infinity_of(of), infinity_of(of) - 1, infinity_of(of) + 1};
    for (size_t i = 0; i < MOST_BYTES / of.bytes; i++) {
        const uint64_t first = of.bytes == 2 ? i : draw(&state, UINT64_MAX);
        for (size_t input = 0; input < MOST_INPUTS; input++) {
            const uint64_t choices[] = {first - draw(&state, (uint64_t)12 << of.fraction_bits),
                                        first + draw(&state, 3), draw(&state, UINT64_MAX),
                                        special[draw(&state, 5)]};
            const uint64_t other = choices[draw(&state, 4)] ^ draw(&state, 2) * sign_of(of);
            memcpy(sources[input] + 1 + i * of.bytes, input ? &other : &first, of.bytes);
        }
    }
}

/* In place and to a second output, neither of them aligned. */
static void run(loops *reduce, ost_reduction reduction, char outputs[2][ROOM])
{
    const char *inputs[MOST_INPUTS] = {outputs[0] + MARGIN + 1};
    for (size_t input = 1; input < MOST_INPUTS; input++)
        inputs[input] = sources[input] + 1;
    for (size_t i = 0; i < 2; i++)
        memset(outputs[i], 1, reduction.bytes + 2 * (size_t)MARGIN);
    reduction.inputs = inputs;
    reduction.output = memcpy(outputs[0] + MARGIN + 1, sources[0] + 1, reduction.bytes);
    reduction.second_output = outputs[1] + MARGIN + 1;
    reduce(&reduction, 0);
}

static void compare(ost_reduction reduction)
{
    static char expected[2][ROOM], found[2][ROOM];
    loops *const wider[] = {ost_reduce_avx2, ost_reduce_avx512};
    run(ost_reduce_portable, reduction, expected);
    for (size_t width = 0; width < 2; width++) {
        run(wider[width], reduction, found);
        for (size_t i = 0; i < 2; i++)
            REQUIRE(memcmp(found[i], expected[0], reduction.bytes + 2 * (size_t)MARGIN) == 0,
                    width ? "AVX-512" : "AVX2");
    }
}

int main(void)
{
    const format formats[] = {
        {OST_FLOAT16, 2, 10}, {OST_BFLOAT16, 2, 7}, {OST_FLOAT32, 4, 23}, {OST_FLOAT64, 8, 52}};
    int cases = 0;
    for (size_t f = 0; f < 4; f++) {
        fill(formats[f]);
        ost_reduction reduction = {.scalar = formats[f].type};
        for (reduction.redop = OST_SUM; reduction.redop <= OST_AVG; reduction.redop++)
            for (reduction.input_count = 1; reduction.input_count <= MOST_INPUTS;
                 reduction.input_count++)
                for (size_t bytes = 0; bytes <= 600; bytes += formats[f].bytes, cases++) {
                    reduction.bytes = bytes ? bytes : MOST_BYTES;
                    compare(reduction);
                }
    }
    printf("%d cases\n", cases);
    return 0;
}

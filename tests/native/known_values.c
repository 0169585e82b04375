/* Runs the product's arithmetic on inputs from a test, which checks what it writes.
 *
 * Each case is a line "TYPE OPERATOR INPUTS BYTES" and then the inputs' bytes. */
#include <fenv.h>

#include "op/reduce.h"
#include "ranks.h"

enum { MOST_INPUTS = 8, MOST_BYTES = 1 << 18 };

/* Each buffer is used from its second byte on, as nothing need be aligned. */
static _Alignas(64) char buffers[MOST_INPUTS + 1][MOST_BYTES + 64];

static ost_type type_named(const char *name)
{
    ost_type type = OST_BOOL;
    while (strcmp(ost_dtype_name(ost_dtype_of(type)).text, name) != 0)
        REQUIRE(++type < OST_TYPE_COUNT, name);
    return type;
}

static ost_redop redop_named(const char *name)
{
    ost_redop redop = 0;
    while (strcmp(ost_redop_name(redop), name) != 0)
        REQUIRE(++redop < OST_REDOP_COUNT, name);
    return redop;
}

static void run_case(char *line)
{
    const char *type = strtok(line, " "), *name = strtok(NULL, " ");
    const long count = strtol(strtok(NULL, " "), NULL, 10);
    const size_t bytes = strtoul(strtok(NULL, " "), NULL, 10);
    REQUIRE(count > 0 && count <= MOST_INPUTS && bytes <= MOST_BYTES, type);
    const char *inputs[MOST_INPUTS];
    for (long i = 0; i < count; i++) {
        inputs[i] = buffers[i] + 1;
        REQUIRE(fread(buffers[i] + 1, 1, bytes, stdin) == bytes, type);
    }
    char *output = buffers[MOST_INPUTS] + 1;
    ost_reduce(&(ost_reduction){.scalar = type_named(type),
                                .redop = redop_named(name),
                                .input_count = (int32_t)count,
                                .inputs = inputs,
                                .output = output,
                                .bytes = bytes});
    fwrite(output, 1, bytes, stdout);
}

int main(void)
{
    ost_reduce_choose(SIZE_MAX);
    /* A reduction must neither use the caller's mode nor change it. */
    fesetround(FE_TOWARDZERO);
    for (char line[64]; fgets(line, sizeof line, stdin);)
        run_case(line);
    REQUIRE(fegetround() == FE_TOWARDZERO, "");
    return 0;
}

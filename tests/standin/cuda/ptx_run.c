/* Runs a kernel's threads, one after another. */
#include "ptx.h"

enum { MAX_STEPS = 1 << 24 };

/* What a dry run knows of a slot. A result is the worst of its sources. */
typedef enum { KNOWN, FROM_MEMORY, UNSET } knowledge;

static uint64_t compute(const ptx_instruction *instruction, const uint64_t *slots)
{
    const uint64_t a = slots[instruction->sources[0]], b = slots[instruction->sources[1]];
    switch (instruction->action) {
    case ADD:
        return a + b;
    case SUBTRACT:
        return a - b;
    case MULTIPLY:
        return a * b;
    case MULTIPLY_ADD:
        return a * b + slots[instruction->sources[2]];
    case DIVIDE:
        return b ? a / b : UINT64_MAX;
    case AND:
        return a & b;
    case XOR:
        return a ^ b;
    case SHIFT_RIGHT:
        return b < 64 ? a >> b : 0;
    case EQUAL:
        return a == b;
    case NOT_EQUAL:
        return a != b;
    case LESS:
        return a < b;
    case NOT_LESS:
        return a >= b;
    default:
        return a;
    }
}

static bool is_skipped(const ptx_instruction *instruction, const uint64_t *slots)
{
    return (slots[instruction->guard] != 0) == instruction->negated;
}

static uint64_t address_of(const ptx_instruction *instruction, const uint64_t *slots)
{
    return slots[instruction->sources[0]] + slots[instruction->sources[1]];
}

static void start_thread(const ptx_launch *launch, uint64_t thread, uint64_t *slots)
{
    memcpy(slots, launch->initial, (size_t)launch->kernel->slots * sizeof *slots);
    slots[THREAD_ID] = thread % slots[THREAD_COUNT];
    slots[BLOCK_ID] = thread / slots[THREAD_COUNT];
}

static uint64_t count_threads(const ptx_launch *launch)
{
    return launch->initial[THREAD_COUNT] * launch->initial[BLOCK_COUNT];
}

static knowledge worse(knowledge one, knowledge other)
{
    return one > other ? one : other;
}

/* These two return what is wrong, or NULL. */
static const char *dry_run_access(ptx_launch *launch, uint64_t at, const uint64_t *slots)
{
    const ptx_instruction *instruction = &launch->kernel->code[at];
    const uint64_t begin = address_of(instruction, slots), end = begin + instruction->bytes;
    if (begin & (instruction->bytes - 1) || end < begin)
        return "an address is misaligned";
    if (!launch->reach[at].end || begin < launch->reach[at].begin)
        launch->reach[at].begin = begin;
    if (end > launch->reach[at].end)
        launch->reach[at].end = end;
    return NULL;
}

static const char *dry_run_thread(ptx_launch *launch, uint64_t thread)
{
    const ptx_kernel *kernel = launch->kernel;
    uint64_t slots[MAX_SLOTS];
    knowledge known[MAX_SLOTS] = {0};
    start_thread(launch, thread, slots);
    for (int slot = 0; slot < kernel->slots; slot++)
        known[slot] = kernel->is_register[slot] ? UNSET : KNOWN;
    for (uint64_t next = 0, steps = 0; next < (uint64_t)kernel->length; steps++) {
        const uint64_t at = next++;
        const ptx_instruction *instruction = &kernel->code[at];
        const ptx_action action = instruction->action;
        const int *sources = instruction->sources;
        const knowledge guard = known[instruction->guard];
        if (guard == KNOWN && is_skipped(instruction, slots))
            continue;
        const knowledge place = worse(guard, worse(known[sources[0]], known[sources[1]]));
        const knowledge all = worse(place, known[sources[2]]);
        if (all == UNSET ||
            (guard != KNOWN && action < LOAD && known[instruction->result] == UNSET))
            return "a register is read before it is written";
        if (action >= LOAD && place != KNOWN)
            return "an address or a branch depends on data, which is not modelled";
        if (steps > MAX_STEPS)
            return "a thread does not end";
        if (action == RETURN)
            break;
        if (action == BRANCH) {
            next = slots[instruction->label];
        } else if (action < LOAD) {
            slots[instruction->result] = compute(instruction, slots);
            known[instruction->result] = all;
        } else {
            const char *fault = dry_run_access(launch, at, slots);
            if (fault)
                return fault;
            if (action == LOAD)
                known[instruction->result] = FROM_MEMORY;
        }
    }
    return NULL;
}

bool ptx_dry_run(ptx_launch *launch)
{
    const ptx_kernel *kernel = launch->kernel;
    for (uint64_t thread = 0; thread < count_threads(launch); thread++) {
        const char *fault = dry_run_thread(launch, thread);
        if (fault)
            return standin_refuse(false, "%s: %s", kernel->name, fault);
    }
    for (int at = 0; at < kernel->length; at++) {
        standin_range range;
        if (!standin_range_find(kernel->name, (void *)launch->reach[at].begin,
                                launch->reach[at].end - launch->reach[at].begin,
                                kernel->code[at].action == STORE, standin_current_device(), &range))
            return false;
        launch->reach[at].bytes = range.bytes;
        standin_range_hold(&range);
        STANDIN_PUSH(launch->work.ranges, range);
    }
    return true;
}

static void run_thread(const ptx_launch *launch, uint64_t thread)
{
    uint64_t slots[MAX_SLOTS];
    start_thread(launch, thread, slots);
    for (uint64_t next = 0; next < (uint64_t)launch->kernel->length;) {
        const uint64_t at = next++;
        const ptx_instruction *instruction = &launch->kernel->code[at];
        if (is_skipped(instruction, slots))
            continue;
        if (instruction->action == RETURN)
            return;
        if (instruction->action == BRANCH) {
            next = slots[instruction->label];
        } else if (instruction->action < LOAD) {
            slots[instruction->result] = compute(instruction, slots);
        } else {
            /* Little-endian, like every CUDA host. */
            char *bytes = launch->reach[at].bytes +
                          (address_of(instruction, slots) - launch->reach[at].begin);
            if (instruction->action == STORE) {
                memcpy(bytes, &slots[instruction->sources[2]], instruction->bytes);
            } else {
                slots[instruction->result] = 0;
                memcpy(&slots[instruction->result], bytes, instruction->bytes);
            }
        }
    }
}

void ptx_run(standin_work *launch)
{
    for (uint64_t thread = 0; thread < count_threads((ptx_launch *)launch); thread++)
        run_thread((ptx_launch *)launch, thread);
}

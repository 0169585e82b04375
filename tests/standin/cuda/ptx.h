/* A small part of PTX: 64-bit registers, predicates, unsigned arithmetic and global memory, in a
 * grid of one dimension. Anything else is refused. */
#ifndef STANDIN_PTX_H
#define STANDIN_PTX_H

#include "../standin.h"

/* A thread's state is an array of slots: these, the parameters, the registers and the constants. */
enum { THREAD_ID, THREAD_COUNT, BLOCK_ID, BLOCK_COUNT, ALWAYS, FIRST_PARAMETER };
enum { MAX_SLOTS = 96, MAX_INSTRUCTIONS = 96, MAX_NAME = 32 };

typedef enum {
    MOVE,
    ADD,
    SUBTRACT,
    MULTIPLY,
    MULTIPLY_ADD,
    DIVIDE,
    AND,
    XOR,
    SHIFT_RIGHT,
    EQUAL,
    NOT_EQUAL,
    LESS,
    NOT_LESS,
    LOAD,
    STORE,
    BRANCH,
    RETURN,
} ptx_action;

typedef struct {
    ptx_action action;
    int guard; /* it runs if this slot is nonzero, or with `negated` if it is zero */
    bool negated;
    int result;     /* a slot */
    int sources[3]; /* slots, ALWAYS if unused. An access has its base and offset first */
    size_t bytes;   /* of an access */
    int label;      /* a slot, which holds the index of an instruction */
} ptx_instruction;

typedef struct {
    char name[MAX_NAME];
    int parameters, slots, length;
    uint64_t initial[MAX_SLOTS];
    bool is_register[MAX_SLOTS];
    ptx_instruction code[MAX_INSTRUCTIONS];
} ptx_kernel;

typedef STANDIN_LIST(ptx_kernel) ptx_module;

/* ptx_parse.c. Reports what it does not know as a violation. */
bool ptx_parse(const char *text, ptx_module *module);

/* ptx_run.c */
typedef struct {
    standin_work work;
    const ptx_kernel *kernel;
    uint64_t initial[MAX_SLOTS]; /* with the arguments and the grid's size */
    struct {
        uint64_t begin, end;
        char *bytes;
    } reach[MAX_INSTRUCTIONS]; /* the memory that each instruction touches */
} ptx_launch;

/* Runs the kernel without its data, to fill in `reach` and the work's ranges, which a launch must
 * know when it is queued. So addresses and branches may not depend on data. */
bool ptx_dry_run(ptx_launch *launch);
void ptx_run(standin_work *launch);

#endif

/* The time of single kernels, and the sums of it that make up a module. */
#ifndef OST_PLANNER_KERNEL_COST_H
#define OST_PLANNER_KERNEL_COST_H

#include "planner/problem.h"

/* Bytes per parameter under mixed-precision Adam. */
enum { OST_WEIGHT_BYTES = 2, OST_GRADIENT_BYTES = 4, OST_OPTIMIZER_BYTES = 12 };

/* What one micro-batch costs one rank in a module, such as a layer, the embedding or the head.
 * Every field adds up over the module's parts. Counts are of all three passes. */
#define OST_MODULE_COSTS(X)                                                  \
    X(forward)                                                               \
    X(backward)                                                              \
    X(recompute)         /* seconds on the device */                         \
    X(split_seconds)     /* of those, in the matmuls that mp splits */       \
    X(attention_seconds) /* and in attention itself */                       \
    X(launches)                                                              \
    X(all_reduces) /* of the hidden states over mp */                        \
    X(kv_rings)    /* of the keys and values, or their gradients, over cp */ \
    X(dispatches)  /* round trips of the tokens to their experts */          \
    X(parameters)                                                            \
    X(expert_parameters)                                                     \
    X(activation_bytes) /* from the forward pass until the backward pass */  \
    X(temporary_bytes)  /* held by one module and micro-batch at a time */

typedef struct {
#define OST_MODULE_FIELD(name) double name;
    OST_MODULE_COSTS(OST_MODULE_FIELD)
} ost_module_cost;

void ost_module_add(ost_module_cost *sum, const ost_module_cost *part, double times);

/* The time to read or write that much of the device's memory. */
double ost_memory_access_seconds(const ost_problem *problem, double bytes);
/* `efficiency` is the share of the 16-bit peak that its arithmetic reaches. */
double ost_kernel_seconds(const ost_problem *problem, double flops, double efficiency,
                          double bytes);

/* `rows` of width `in` times a matrix. With `experts`, that many kernels share the rows. */
typedef struct {
    double rows, in, out, experts;
    bool is_split; /* by mp */
    bool stays_16_bit;
} ost_matmul;

/* Adds its forward and backward kernels, up to the accumulation of the matrix's gradient. */
void ost_module_add_matmul(ost_module_cost *sum, const ost_problem *problem, ost_matmul matmul);
/* Adds kernels that only read and write those bytes. */
void ost_module_add_traffic(ost_module_cost *sum, const ost_problem *problem, double forward,
                            double backward);

#endif

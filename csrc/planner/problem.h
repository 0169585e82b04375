/* What is to be planned: a transformer, a cluster and a batch.
 *
 * The planner only adds, multiplies, divides and compares, so that every rank, whatever its
 * processor or C library, comes to the same plan. Sizes are kept small enough by their readers
 * that no product of two overflows; larger products are taken as doubles. */
#ifndef OST_PLANNER_PROBLEM_H
#define OST_PLANNER_PROBLEM_H

#include <stdbool.h>

#include "base/error.h"

enum {
    OST_PLAN_MAX_LAYERS = 1024,
    OST_PLAN_MAX_HEADS = 4096,
    OST_PLAN_MAX_PER_HOST = 1024,
    OST_PLAN_MAX_DEVICES = 1 << 20,
    OST_PLAN_MAX_SIZE = 1 << 24, /* of a batch, a sequence, a vocabulary or a width */
};

typedef struct {
    int32_t layers, hidden, heads, seq_len, vocab;
    int32_t kv_heads, head_dim, ffn_hidden;
    int32_t window;    /* the most keys that a query sees */
    int32_t positions; /* rows of a learned position table; with none, positions are rotary */
    bool gated, biases, dropout, tied_embeddings, flash_attention;
} ost_model;

/* Peak figures, as data sheets give them. */
typedef struct {
    double tflops, memory_gib, memory_gb_per_s, link_gb_per_s;
    double sustained; /* the share of `tflops` that its power limit allows */
} ost_device;

/* How close software comes to those figures. docs/cost-model.md explains each. */
typedef struct {
    double matmul_efficiency, unaligned_efficiency, attention_efficiency, memory_efficiency;
    double link_efficiency, network_efficiency, overlap_efficiency;
    double matmul_seconds, launch_seconds, collective_seconds;
    double link_hop_seconds, network_hop_seconds;
    double usable_memory;
} ost_constants;

typedef struct {
    int32_t devices, per_host;
    double network_gbps; /* of a host, in gigabits */
} ost_cluster;

typedef struct {
    ost_model model;
    ost_device device;
    ost_constants constants;
    ost_cluster cluster;
    int32_t global_batch;
    bool overlap_gradients, gradient_fp32_sync;
} ost_problem;

/* Gives the sizes that are 0 their usual values, and checks that all agree. */
OST_CHECKED ost_status ost_model_resolve(ost_model *model, ost_error *error);

/* The parameters that one of `mp` ranks holds. A vocabulary that is split is padded, so that each
 * rank's part is a multiple of 8 rows. */
double ost_model_layer_parameters(const ost_model *model, int32_t mp);
double ost_model_table_parameters(const ost_model *model, int32_t mp);
double ost_model_norm_parameters(const ost_model *model);
double ost_model_parameters(const ost_model *model);

/* How many keys are multiplied with a query, on average. Only flash attention skips masked ones. */
double ost_model_keys_per_query(const ost_model *model);
/* The FLOPs of a forward and a backward pass, with nothing recomputed. */
double ost_model_flops_per_token(const ost_model *model);

/* The bytes of a device that a plan may fill. */
double ost_problem_capacity(const ost_problem *problem);

#endif

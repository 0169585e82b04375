/* A decoder-only transformer, and the counts of its parameters and FLOPs. */
#ifndef OST_PLANNER_MODEL_H
#define OST_PLANNER_MODEL_H

#include <stdbool.h>

#include "base/error.h"

enum {
    OST_PLAN_MAX_LAYERS = 1024,
    OST_PLAN_MAX_HEADS = 4096,
    OST_PLAN_MAX_EXPERTS = 1 << 14,
    OST_PLAN_MAX_SIZE = 1 << 24, /* of a batch, a sequence, a vocabulary or a width */
};

/* The first `dense_layers` have no experts. The other layers without experts, and those without a
 * window, are taken to be spread evenly, so they count as a share of every layer. */
typedef struct {
    int32_t layers, hidden, heads, seq_len, vocab;
    int32_t kv_heads, head_dim, ffn_hidden;
    int32_t window;      /* the most keys that a query sees */
    int32_t full_layers; /* have no window */
    int32_t positions;   /* rows of a learned position table; with none, positions are rotary */
    int32_t experts, experts_per_token, expert_hidden;
    int32_t shared_hidden; /* of all shared experts together */
    int32_t dense_layers, later_dense_layers;
    /* Latent attention, if there is a `kv_rank`. All heads share `rope_dim` of a key. */
    int32_t kv_rank, q_rank, rope_dim;
    int32_t value_dim;  /* 0 if it is `head_dim` */
    int32_t mtp_layers; /* of multi-token prediction; each runs the head again */
    bool gated, biases, dropout, tied_embeddings, flash_attention;
    bool chunked; /* windows are fixed blocks of the sequence, and do not slide */
} ost_model;

/* Gives the sizes that are 0 their usual values, and checks that all agree. */
OST_CHECKED ost_status ost_model_resolve(ost_model *model, ost_error *error);

static inline double ost_model_value_dim(const ost_model *model)
{
    return model->value_dim ? model->value_dim : model->head_dim;
}

/* Of the layers after `dense_layers`, the share that has experts. */
double ost_model_expert_share(const ost_model *model);

/* The parameters that one of `mp` ranks holds. Attention counts both norms. A vocabulary that
 * is split is padded, so that each rank's part is a multiple of 8 rows. */
double ost_model_attention_parameters(const ost_model *model, int32_t mp);
double ost_model_ffn_parameters(const ost_model *model, int32_t width, int32_t mp);
double ost_model_table_parameters(const ost_model *model, int32_t mp);
double ost_model_norm_parameters(const ost_model *model);

/* Of the whole model, with `experts` of each layer's routed experts. */
double ost_model_parameters(const ost_model *model, int32_t experts);

/* How many keys are multiplied with a query, on average over queries and layers. Only flash
 * attention skips masked ones. */
double ost_model_keys_per_query(const ost_model *model);
/* The FLOPs of a forward and a backward pass, with nothing recomputed. */
double ost_model_flops_per_token(const ost_model *model);

#endif

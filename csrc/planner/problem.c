/* Counts a model's parameters and FLOPs. */
#include "planner/problem.h"

#include <math.h>

ost_status ost_model_resolve(ost_model *model, ost_error *error)
{
    if (!model->head_dim && model->hidden % model->heads)
        return ost_fail(error, OST_ERR_VALUE,
                        "hidden (%d) is not divisible by heads (%d), and no head_dim is given",
                        model->hidden, model->heads);
    if (!model->ffn_hidden && model->gated)
        return ost_fail(error, OST_ERR_VALUE,
                        "a gated feed-forward layer has no usual width, so give ffn_hidden");
    if (!model->head_dim)
        model->head_dim = model->hidden / model->heads;
    if (!model->kv_heads)
        model->kv_heads = model->heads;
    if (!model->ffn_hidden)
        model->ffn_hidden = 4 * model->hidden;
    if (model->heads % model->kv_heads)
        return ost_fail(error, OST_ERR_VALUE, "heads (%d) is not divisible by kv_heads (%d)",
                        model->heads, model->kv_heads);
    if (model->positions && model->positions < model->seq_len)
        return ost_fail(error, OST_ERR_VALUE, "seq_len is %d, but the model has only %d positions",
                        model->seq_len, model->positions);
    return OST_OK;
}

/* The summed output widths of a layer's QKV projection and of its first feed-forward matmul. */
static double widened(const ost_model *model)
{
    return (model->heads + 2.0 * model->kv_heads) * model->head_dim +
           (model->gated ? 2.0 : 1.0) * model->ffn_hidden;
}

static double matrix_parameters(const ost_model *model)
{
    return model->hidden *
           (widened(model) + (double)model->heads * model->head_dim + model->ffn_hidden);
}

double ost_model_norm_parameters(const ost_model *model)
{
    return (model->biases ? 2.0 : 1.0) * model->hidden;
}

double ost_model_layer_parameters(const ost_model *model, int32_t mp)
{
    const double biases = model->biases ? widened(model) / mp + 2.0 * model->hidden : 0;
    return matrix_parameters(model) / mp + biases + 2 * ost_model_norm_parameters(model);
}

double ost_model_table_parameters(const ost_model *model, int32_t mp)
{
    const int32_t rows = mp == 1 ? model->vocab : (model->vocab + 8 * mp - 1) / (8 * mp) * 8;
    return (double)rows * model->hidden;
}

double ost_model_parameters(const ost_model *model)
{
    return model->layers * ost_model_layer_parameters(model, 1) +
           (model->tied_embeddings ? 1 : 2) * ost_model_table_parameters(model, 1) +
           (double)model->positions * model->hidden + ost_model_norm_parameters(model);
}

double ost_model_keys_per_query(const ost_model *model)
{
    const double length = model->seq_len;
    if (!model->flash_attention)
        return length;
    const double window = model->window && model->window < length ? model->window : length;
    return window - window * window / (2 * length);
}

double ost_model_flops_per_token(const ost_model *model)
{
    const double attention = 2 * ost_model_keys_per_query(model) * model->heads * model->head_dim;
    return 6 * (model->layers * (matrix_parameters(model) + attention) +
                ost_model_table_parameters(model, 1));
}

double ost_problem_capacity(const ost_problem *problem)
{
    return floor(problem->device.memory_gib * (1 << 30) * problem->constants.usable_memory);
}

/* Combines the compute, communication and memory models into one estimate. */
#include "planner/estimate.h"

static ost_status check_partition(const ost_problem *problem, const ost_config *config,
                                  const ost_partition *partition, ost_error *error)
{
    if (partition->stages != config->pp)
        return ost_fail(error, OST_ERR_STRATEGY, "stage_layers has %d entries, but pp is %d",
                        partition->stages, config->pp);
    int32_t layers = 0;
    for (int32_t stage = 0; stage < partition->stages; stage++) {
        const bool is_end = stage == 0 || stage == config->pp - 1;
        if (partition->layers[stage] < config->interleave - is_end)
            return ost_fail(error, OST_ERR_STRATEGY,
                            "stage_layers gives stage %d only %d, too few for interleave (%d)",
                            stage, partition->layers[stage], config->interleave);
        layers += partition->layers[stage];
    }
    if (layers != problem->model.layers)
        return ost_fail(error, OST_ERR_STRATEGY, "stage_layers adds up to %d, but layers is %d",
                        layers, problem->model.layers);
    return OST_OK;
}

ost_status ost_estimate_of(const ost_problem *problem, const ost_config *config,
                           ost_partition *partition, ost_estimate *estimate, ost_error *error)
{
    const ost_model *model = &problem->model;
    OST_TRY(ost_config_check(problem, config, error));
    partition->chunks = config->interleave;
    partition->dense_layers = model->dense_layers;
    if (!partition->stages) {
        partition->stages = config->pp;
        ost_partition_evenly(partition, model->layers);
    }
    OST_TRY(check_partition(problem, config, partition, error));

    const ost_compute_cost compute = ost_compute_cost_of(problem, config);
    const ost_comm_cost comm = ost_comm_cost_of(problem, config);
    const ost_timing timing = ost_timing_of(problem, config, &compute, &comm);
    ost_linear bytes[OST_PLAN_MAX_LAYERS];
    ost_memory_by_layers(problem, config, &compute, 0, config->pp, bytes);
    ost_stage slowest = {0}, fullest = {0};
    const double step = ost_partition_cost(partition, ost_timing_cost(&timing), &slowest);
    const double peak = ost_partition_cost(partition, ost_stage_cost_by_lines(bytes), &fullest);
    const double flops = ost_model_flops_per_token(model) * problem->global_batch * model->seq_len;
    const double tflops = problem->precision == OST_PRECISION_FP8 ? problem->device.fp8_tflops
                                                                  : problem->device.tflops;
    *estimate = (ost_estimate){
        .step_seconds = step,
        .memory_bytes = peak,
        .utilisation = flops / (step * problem->cluster.devices * tflops * 1e12),
        .fits = peak <= ost_problem_capacity(problem),
        .comm = comm,
        .time = ost_timing_breakdown(&timing, &slowest, step),
        .memory = ost_memory_of_stage(problem, config, &compute, &fullest),
    };
    return OST_OK;
}

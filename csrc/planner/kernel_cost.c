/* A kernel takes the time of its arithmetic or of its memory traffic, whichever is longer. */
#include "planner/kernel_cost.h"

void ost_module_add(ost_module_cost *sum, const ost_module_cost *part, double times)
{
#define ADD(name) sum->name += times * part->name;
    OST_MODULE_COSTS(ADD)
}

double ost_memory_access_seconds(const ost_problem *problem, double bytes)
{
    const ost_constants *constants = &problem->constants;
    return bytes / (problem->device.memory_gb_per_s * 1e9 * constants->memory_efficiency *
                    constants->kernel_speed);
}

double ost_kernel_seconds(const ost_problem *problem, double flops, double efficiency, double bytes)
{
    const double speed = problem->constants.kernel_speed;
    const double peak = problem->device.tflops * 1e12 * problem->device.sustained * speed;
    const double arithmetic = flops / (peak * efficiency);
    const double traffic = ost_memory_access_seconds(problem, bytes);
    return problem->constants.matmul_seconds / speed +
           (arithmetic > traffic ? arithmetic : traffic);
}

void ost_module_add_traffic(ost_module_cost *sum, const ost_problem *problem, double forward,
                            double backward)
{
    sum->forward += ost_memory_access_seconds(problem, forward);
    sum->backward += ost_memory_access_seconds(problem, backward);
}

static double efficiency_of(const ost_problem *problem, const ost_matmul *matmul, bool is_fp8)
{
    const ost_constants *constants = &problem->constants;
    /* The fastest kernels need rows of whole 16-byte words. */
    const bool is_aligned = (int64_t)matmul->in % 8 == 0 && (int64_t)matmul->out % 8 == 0;
    const double gain = problem->device.fp8_tflops / problem->device.tflops;
    return (is_aligned ? constants->matmul_efficiency : constants->unaligned_efficiency) *
           (is_fp8 ? gain * constants->fp8_efficiency : 1);
}

void ost_module_add_matmul(ost_module_cost *sum, const ost_problem *problem, ost_matmul matmul)
{
    const bool is_fp8 = problem->precision == OST_PRECISION_FP8 && !matmul.stays_16_bit;
    const double efficiency = efficiency_of(problem, &matmul, is_fp8);
    const double kernels = matmul.experts ? matmul.experts : 1, rows = matmul.rows / kernels;
    const double flops = 2 * rows * matmul.in * matmul.out, width = is_fp8 ? 1 : 2;
    const double inputs = rows * matmul.in, outputs = rows * matmul.out;
    const double weights = matmul.in * matmul.out;
    const double product = kernels * ost_kernel_seconds(problem, flops, efficiency,
                                                        width * (inputs + weights) + 2 * outputs);
    /* A fused kernel adds to the 32-bit gradient itself. Otherwise it writes 16 bits, and another
     * kernel adds them. */
    const double accumulation = 2 * OST_GRADIENT_BYTES * weights;
    const double gradient =
        problem->fused
            ? kernels * ost_kernel_seconds(problem, flops, efficiency,
                                           width * (inputs + outputs) + accumulation)
            : product + kernels * ost_memory_access_seconds(problem, 2 * weights + accumulation);
    sum->forward += product;
    sum->backward += product + gradient;
    sum->split_seconds += matmul.is_split ? 2 * product + gradient : 0;
    sum->launches++;
    /* The input and the output's gradient are each read, and written in 8 bits twice: as they are,
     * and transposed. */
    if (is_fp8)
        ost_module_add_traffic(sum, problem, 4 * kernels * inputs, 4 * kernels * outputs);
}

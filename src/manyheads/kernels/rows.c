// The softmax and sigmoid losses of rows of scores, with their gradients written over them. A row stays in the cache
// from its first reading to its last, where torch would make seven passes over all rows.
//
// Tables are (n, m) and contiguous. With no factors, the scores are left as they are.

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

enum { LANES = 8, RUN = 32 * LANES };  // of AVX2. A run is summed in float, and the runs in double.
static const float SMALLEST_EXPONENT = -60;  // as in losses/rules.py
typedef __m256 vector;

static inline vector all(float value) { return _mm256_set1_ps(value); }
static inline float sum_of(vector v) { return v[0] + v[1] + v[2] + v[3] + v[4] + v[5] + v[6] + v[7]; }

// Where either is NaN, the instruction gives its second operand, so a NaN among the values is kept.
static inline vector at_least(float floor, vector values) { return _mm256_max_ps(all(floor), values); }

// Of the lanes, those that lie within a row that has so many entries `left`.
static inline __m256i inside(int64_t left) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(left), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

static inline vector load(const float *from, int64_t left, float beyond) {
    if (left >= LANES) return _mm256_loadu_ps(from);
    return _mm256_blendv_ps(all(beyond), _mm256_maskload_ps(from, inside(left)), (vector)inside(left));
}

static inline void store(float *to, int64_t left, vector values) {
    left >= LANES ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, inside(left), values);
}

// exp(x) = 2^whole × exp(rest), with |rest| ≤ ln 2 / 2 and Taylor's series. ln 2 is split, so that `rest` is exact.
static inline vector exponential(vector x) {
    vector whole = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    vector rest = x - whole * 0.693359375f + whole * 2.12194440e-4f, series = all(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    for (int i = 0; i < 6; i++) series = series * rest + terms[i];
    return series * (vector)_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23);
}

// log(1 + x) = 2 artanh(x / (2 + x)), for x from 0 to 1. The square is floored, since a denormal one would be slow.
static inline vector log_one_plus(vector x) {
    vector ratio = x / (2 + x), floored = at_least(1e-6f, ratio), series = all(1.f / 11);
    const float terms[] = {1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1};
    for (int i = 0; i < 5; i++) series = series * (floored * floored) + terms[i];
    return 2 * ratio * series;
}

static inline float largest(const float *row, int64_t m) {
    vector best = all(-1e30f);
    for (int64_t j = 0; j < m; j += LANES) best = _mm256_max_ps(load(row + j, m - j, -INFINITY), best);
    float most = best[0];
    for (int lane = 1; lane < LANES; lane++) most = best[lane] > most ? best[lane] : most;
    return most;
}

// `out` and `factors` are (n, 4), in the order of Statistics in losses/statistics.py, which has the formulas.
void softmax_statistics(float *scores, int64_t n, int64_t m, const int64_t *target, const float *factors, float *out,
                        int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t i = 0; i < n; i++) {
        float *row = scores + i * m, best = largest(row, m), own_score = row[target[i]];
        const float *factor = factors ? factors + 4 * i : NULL;
        int keeps_weights = factor && factor[1] == 0;  // the entropy's gradient needs the scores once more

        // The other classes are summed apart, so that a row which is almost surely right keeps its precision.
        row[target[i]] = -INFINITY;
        double others = 0, moment = 0;
        for (int64_t start = 0; start < m; start += RUN) {
            vector sum = all(0), weighted = all(0);
            for (int64_t j = start; j < m && j < start + RUN; j += LANES) {
                __builtin_prefetch(row + m + j);  // the next row comes from memory while this one is computed
                vector shifted = at_least(SMALLEST_EXPONENT, load(row + j, m - j, -INFINITY) - best);
                vector weight = exponential(shifted);
                sum += weight, weighted += weight * shifted;
                if (keeps_weights) store(row + j, m - j, weight);
            }
            others += sum_of(sum), moment += sum_of(weighted);
        }
        double own = (double)own_score - best, floored = own < SMALLEST_EXPONENT ? SMALLEST_EXPONENT : own;
        double total = exp(floored) + others, log_total = own == 0 ? log1p(others) : log(total);
        double mean = (moment + exp(floored) * floored) / total;
        out[4 * i] = log_total - own, out[4 * i + 1] = log_total - mean;
        out[4 * i + 2] = best + log_total, out[4 * i + 3] = 1;
        row[target[i]] = own_score;
        if (!factor) continue;

        float level = (factor[0] + factor[2] + factor[1] * mean) / total, slope = -factor[1] / total;
        for (int64_t j = 0; j < m; j += LANES) {
            vector held = load(row + j, m - j, 0), gradient = held * level;
            if (!keeps_weights) {
                vector shifted = at_least(SMALLEST_EXPONENT, held - best);
                gradient = exponential(shifted) * (level + slope * shifted);
            }
            store(row + j, m - j, gradient);
        }
        row[target[i]] = (exp(floored) * (factor[2] - factor[1] * (floored - mean)) - factor[0] * others) / total;
    }
}

// For a target of 0 and 1. `out` and `factors` are (n,).
void sigmoid_losses(float *scores, int64_t n, int64_t m, const float *target, const float *factors, float *out,
                    int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t i = 0; i < n; i++) {
        float *row = scores + i * m;
        double loss = 0;
        for (int64_t start = 0; start < m; start += RUN) {
            vector sum = all(0);
            for (int64_t j = start; j < m && j < start + RUN; j += LANES) {
                vector sign = 1 - 2 * load(target + i * m + j, m - j, 0);
                vector wrong = sign * load(row + j, m - j, -INFINITY);  // the log-odds of an error
                vector odds = exponential(at_least(SMALLEST_EXPONENT, _mm256_or_ps(wrong, all(-0.f))));  // of -|wrong|
                sum += at_least(0, wrong) + log_one_plus(odds);
                vector error = _mm256_blendv_ps(all(1), odds, wrong) / (1 + odds);  // which picks by the sign
                if (factors) store(row + j, m - j, error * sign * factors[i]);
            }
            loss += sum_of(sum);
        }
        out[i] = loss;
    }
}

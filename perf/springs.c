/* A chain of 64 masses on nonlinear springs, pushed at one end: a small native simulator. */
#include <math.h>

enum { MASSES = 64, SUBSTEPS = 400 };

double step(double *state, int action, float *observation) {
    double *x = state, *v = state + MASSES;
    for (int s = 0; s < SUBSTEPS; s++) {
        double left = action - 1;
        for (int i = 0; i < MASSES; i++) {
            double right = sin(x[i] - (i + 1 < MASSES ? x[i + 1] : 0));
            v[i] += 0.001 * (left - right - 0.1 * v[i]);
            left = right;
        }
        for (int i = 0; i < MASSES; i++) x[i] += 0.001 * v[i];
    }
    for (int i = 0; i < MASSES; i++) observation[i] = x[i];
    return -fabs(x[MASSES / 2] - 1);
}

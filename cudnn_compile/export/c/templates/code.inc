${signature}
 *
 * The cubins and cuDNN's serialized plans, which ${prefix}.c includes.
 */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverlength-strings"

${images}

#pragma GCC diagnostic pop

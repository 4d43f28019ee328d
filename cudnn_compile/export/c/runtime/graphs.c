/* ---- Consecutive kernels as one CUDA graph, since the host would take longer to launch them than the GPU to run them.
 *
 * A graph is built node by node: a stream capture would disturb other threads. Where a few launches have changed since
 * the call before, their nodes are updated. Where most have, the kernels are launched one by one. */

/* Drivers before CUDA 12.3 lack this function. */
#pragma weak cuGraphAddDependencies_v2

/* Consecutive kernels, or one launch of cuDNN's. */
typedef struct {
  Prepared *launches;
  int count;
  int is_unsettled; /* most of it has changed in this call */
  int has_stale_nodes;
  int is_refused; /* the driver could not make its graph */
  CUgraph graph;  /* an update names a node of this */
  CUgraphExec executable;
} Segment;

/* The driver lets a launch that is under way finish. */
static void drop_graph(Segment *segment) {
  if (segment->executable) cuGraphExecDestroy(segment->executable);
  if (segment->graph) cuGraphDestroy(segment->graph);
  segment->executable = NULL;
  segment->graph = NULL;
}

static Status fill_segment(const Program *program, Segment *segment, const Values *values) {
  int running = 0, changed = 0, has_other_members = 0;
  for (Prepared *each = segment->launches; each < segment->launches + segment->count; ++each) {
    const int was_left_out = each->is_left_out;
    int has_changed;
    TRY(fill_launch(program, each, values, &has_changed));
    has_other_members |= each->is_left_out != was_left_out;
    if (each->is_left_out) continue;
    each->is_node_stale |= has_changed;
    running += 1;
    changed += has_changed;
  }
  if (has_other_members) drop_graph(segment);
  segment->has_stale_nodes |= changed > 0;
  segment->is_unsettled = has_other_members || 2 * changed > running;
  return CUDNN_COMPILE_SUCCESS;
}

static CUDA_KERNEL_NODE_PARAMS node_of(const Prepared *prepared) {
  CUDA_KERNEL_NODE_PARAMS node;
  memset(&node, 0, sizeof node);
  node.func = prepared->loaded->function;
  node.gridDimX = prepared->grid;
  node.blockDimX = prepared->launch->block;
  node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
  node.sharedMemBytes = prepared->launch->shared_bytes;
  node.kernelParams = prepared->pointers;
  return node;
}

/* The edge that stands for programmatic dependent launch in a graph. */
static CUresult add_programmatic_edge(CUgraph graph, CUgraphNode earlier, CUgraphNode later) {
  CUgraphEdgeData edge;
  memset(&edge, 0, sizeof edge);
  edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
  if (!cuGraphAddDependencies_v2) return CUDA_ERROR_NOT_SUPPORTED;
  return cuGraphAddDependencies_v2(graph, &earlier, &later, &edge, 1);
}

/* Returns whether there is a graph. A single kernel gets none. */
static int build_graph(const Model *model, Segment *segment) {
  int running = 0;
  for (int i = 0; i < segment->count; ++i) running += !segment->launches[i].is_left_out;
  if (running < 2) return 0;

  CUresult result = cuGraphCreate(&segment->graph, 0);
  CUgraphNode previous = NULL;
  for (Prepared *each = segment->launches; !result && each < segment->launches + segment->count; ++each) {
    if (each->is_left_out) continue;
    const CUDA_KERNEL_NODE_PARAMS node = node_of(each);
    const size_t num_dependencies = previous && !model->has_dependent_launch ? 1 : 0;
    result = cuGraphAddKernelNode(&each->node, segment->graph, &previous, num_dependencies, &node);
    if (!result && previous && model->has_dependent_launch)
      result = add_programmatic_edge(segment->graph, previous, each->node);
    previous = each->node;
    each->is_node_stale = 0;
  }
  if (!result) result = cuGraphInstantiateWithFlags(&segment->executable, segment->graph, 0);
  segment->is_refused = result != CUDA_SUCCESS;
  return !segment->is_refused;
}

/* Returns whether the graph is up to date. Launches of it that are queued keep their arguments. */
static int update_graph(Segment *segment) {
  for (int i = 0; segment->has_stale_nodes && !segment->is_refused && i < segment->count; ++i) {
    Prepared *each = &segment->launches[i];
    if (!each->is_node_stale || each->is_left_out) continue;
    const CUDA_KERNEL_NODE_PARAMS node = node_of(each);
    segment->is_refused = cuGraphExecKernelNodeSetParams(segment->executable, each->node, &node) != CUDA_SUCCESS;
    each->is_node_stale = 0;
  }
  segment->has_stale_nodes = 0;
  return !segment->is_refused;
}

static Status launch_segment(Model *model, Segment *segment, CUstream stream, int is_captured) {
  const int wants_graph = !is_captured && !segment->is_unsettled && !segment->is_refused;
  segment->is_unsettled = 0;
  if (wants_graph && (segment->executable ? update_graph(segment) : build_graph(model, segment)))
    return DRIVER(cuGraphLaunch(segment->executable, stream));
  return launch_each(model, segment->launches, segment->count, stream);
}

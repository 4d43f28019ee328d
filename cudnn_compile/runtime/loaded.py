"""An executable whose code is on one GPU."""

from collections.abc import Callable, Mapping

from cudnn_compile.cuda import driver
from cudnn_compile.plan.calling import copied_pair
from cudnn_compile.plan.steps import CudnnLaunch, Executable, KernelLaunch, Launch
from cudnn_compile.runtime.cudnn_loader import CudnnLoader
from cudnn_compile.runtime.kernel_loader import KernelLoader
from cudnn_compile.runtime.launches import Launches, Loader, Prepared
from cudnn_compile.runtime.live_sizes import LiveSizes
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.sizes import at
from cudnn_compile.sizes.bands import Setting

_LOADER_TYPES: Mapping[str, Callable[[driver.Context], Loader]] = {
    KernelLaunch.kind: KernelLoader,
    CudnnLaunch.kind: CudnnLoader,
}


def _copies_onto_itself(launch: Launch, addresses: Mapping[str, int]) -> bool:
    pair = copied_pair(launch)
    return pair is not None and addresses[pair[0]] == addresses[pair[1]]


class Loaded:
    """It has a loader only for the kinds of launch that the executable holds, so it needs no other library."""

    def __init__(self, context: driver.Context, executable: Executable) -> None:
        self.context, self.executable = context, executable
        self._loaders: dict[str, Loader] = {}
        with context, driver.capture_exempt():
            for launch in executable.launches:
                if launch.kind not in self._loaders:
                    self._loaders[launch.kind] = _LOADER_TYPES[launch.kind](context)
                self._loaders[launch.kind].load(launch)

    def prepare(
        self,
        addresses: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        workspace: int,
        stream: int,
        part: Executable | None = None,
        setting: Setting | None = None,
    ) -> Launches:
        """`addresses` has those of the inputs and outputs, and `workspace` is where the temporary buffers lie.

        A `part` has only some of the executable's launches, to run in its place. `setting` is for one whose sizes vary.
        """
        executable = part or self.executable
        located = executable.workspace.locate(addresses, workspace)
        located, sizes = (at(located, setting), LiveSizes(setting)) if setting else (located, None)
        prepared = (self.prepare_launch(launch, located, scalars, stream, sizes) for launch in executable.launches)
        return Launches(launch for launch in prepared if launch)

    def prepare_launch(
        self,
        launch: Launch,
        addresses: Mapping[str, int],
        scalars: Mapping[str, Scalar],
        stream: int,
        sizes: LiveSizes | None,
    ) -> Prepared | None:
        """`addresses` has all of the launch's tensors. None if it has nothing to do there."""
        if _copies_onto_itself(launch, addresses):
            return None
        return self._loaders[launch.kind].prepare(launch, addresses, scalars, stream, sizes)

    def close(self) -> None:
        """Unloads the code, once the GPU has finished with it."""
        with self.context, driver.capture_exempt():
            self.context.wait_until_idle()
            for loader in self._loaders.values():
                loader.close()

"""Compiling CUDA C++ to a cubin with NVRTC, which needs no device."""

from rlsched.errors import Error
from rlsched.targets.cuda import install_advice


def variant_for(source: str, arch: str) -> str:
    """wgmma is only in sm_90a, whose code runs on no later GPU."""
    return arch + "a" * ("wgmma." in source)


def compile_source(source: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and a log that gives each kernel's registers, spills and static shared bytes."""
    try:
        from cuda.bindings import nvrtc

        _, *version = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Error(f"compiling for a GPU needs NVRTC; {install_advice()}") from None
    options = [f"--gpu-architecture={variant_for(source, arch)}", "--ptxas-options=-v"]
    if tuple(version) >= (12, 9):
        options.append("--no-cache")  # A hit in the driver's cache would leave the log empty.
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC could not compile the kernel: {log.decode()[:2000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""Finds WebGPU's adapters, and tells hardware from software drivers."""

import ctypes
import sys
from functools import cache
from typing import TYPE_CHECKING

from segrun.errors import DeviceError
from segrun.ort import import_onnxruntime
from segrun.system import import_optional

if TYPE_CHECKING:
    from onnxruntime import OrtEpDevice

PROVIDER_NAME = "WebGpuExecutionProvider"
_PLUGIN_MODULE = "onnxruntime_ep_webgpu"
_VULKAN_HINT = (
    "Install libvulkan1 and the GPU's Vulkan driver (mesa-vulkan-drivers for AMD and Intel), and "
    "check with vulkaninfo."
)
_VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO = 1
_VK_PHYSICAL_DEVICE_TYPE_CPU = 4
# VkPhysicalDeviceProperties.deviceType, counted in uint32 fields.
_DEVICE_TYPE_FIELD_INDEX = 4
_MAX_VULKAN_DEVICES = 64


def require_hardware_adapter(index: int) -> None:
    if is_software_adapter(index):
        raise _create_missing_adapter_error(index)


def is_software_adapter(index: int) -> bool:
    """Return whether adapter `index` is really the CPU. Raises `DeviceError` if there is none."""
    import_optional(_PLUGIN_MODULE, "webgpu")
    if sys.platform == "linux":
        # onnxruntime still lists a GPU that lacks its Vulkan driver, and Mesa's CPU driver would
        # then replace it. WebGPU numbers the hardware adapters first.
        device_types = list_vulkan_device_types()
        is_cpu = sorted(device_type == _VK_PHYSICAL_DEVICE_TYPE_CPU for device_type in device_types)
    else:
        is_cpu = [ep_device.device.type.name == "CPU" for ep_device in list_ep_devices()]
    if index >= len(is_cpu) or not list_ep_devices():
        raise _create_missing_adapter_error(index)
    return is_cpu[index]


def _create_missing_adapter_error(index: int) -> DeviceError:
    hint = _VULKAN_HINT if sys.platform == "linux" else "Update the GPU's driver."
    return DeviceError(f"WebGPU finds no hardware GPU {index}. {hint}")


@cache
def list_ep_devices() -> "list[OrtEpDevice]":
    """Register the plug-in with onnxruntime, and return its devices."""
    onnxruntime = import_onnxruntime()
    if not hasattr(onnxruntime.InferenceSession, "create_ortvalue_from_shape_and_type"):
        raise DeviceError(f"WebGPU needs onnxruntime 1.32 or later, not {onnxruntime.__version__}.")

    def find_devices() -> "list[OrtEpDevice]":
        return [each for each in onnxruntime.get_ep_devices() if each.ep_name == PROVIDER_NAME]

    if not find_devices():  # The application may have registered it already.
        try:
            path = import_optional(_PLUGIN_MODULE, "webgpu").get_library_path()
            onnxruntime.register_execution_provider_library("segrun-webgpu", path)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise DeviceError(f"onnxruntime cannot load its WebGPU plug-in: {error}") from error
    return find_devices()


@cache
def list_vulkan_device_types() -> list[int]:
    """Return the VkPhysicalDeviceType of each device."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    # Every field after the structure's type is zero.
    create_info = (ctypes.c_uint64 * 8)(_VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO)
    instance = ctypes.c_void_p()
    if vulkan.vkCreateInstance(create_info, None, ctypes.byref(instance)):
        return []
    count = ctypes.c_uint32(_MAX_VULKAN_DEVICES)
    handles = (ctypes.c_void_p * _MAX_VULKAN_DEVICES)()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        count.value = 0
    device_types = []
    properties = (ctypes.c_uint32 * 1024)()  # Larger than VkPhysicalDeviceProperties.
    for handle in handles[: count.value]:
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        device_types.append(properties[_DEVICE_TYPE_FIELD_INDEX])
    vulkan.vkDestroyInstance(instance, None)
    return device_types

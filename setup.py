"""Install the top-level folders ops/ and codegen/ as symfx.ops and symfx.codegen."""

from setuptools import find_packages, setup

FOLDERS = {"symfx": "symfx", "symfx.ops": "ops", "symfx.codegen": "codegen"}

if __name__ == "__main__":
    nested = [f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)]
    setup(
        package_dir=FOLDERS,
        packages=[*FOLDERS, *nested],
        package_data={
            "symfx": ["py.typed"],
            "symfx.data": ["sample/*"],
            "symfx.viewer": ["page/*"],
        },
        exclude_package_data={"symfx": ["ops.pyi", "codegen.pyi"]},
    )

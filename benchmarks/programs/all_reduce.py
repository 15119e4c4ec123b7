def main(exits=True):
    # Inside, because Kubeflow ships the function's source alone.
    import os

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    os.write(1, f"sum={total.item()};\n".encode())
    dist.destroy_process_group()
    if exits:
        os._exit(0)  # Gloo now and then aborts while the interpreter shuts down


if __name__ == "__main__":
    main()

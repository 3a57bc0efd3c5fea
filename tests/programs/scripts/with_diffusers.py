import record
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

device = "cuda" if torch.cuda.is_available() else "cpu"
unet = UNet2DModel(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).to(device)
scheduler, optimizer = DDPMScheduler(), torch.optim.SGD(unet.parameters(), 0.01)

losses = []
for images in torch.rand(2, 2, 3, 8, 8).to(device):
    torch.manual_seed(len(losses))
    noise, times = torch.randn_like(images), torch.randint(1000, (2,), device=device)
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    loss = torch.nn.functional.mse_loss(predicted, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

DDPMPipeline(unet, scheduler).save_pretrained("painter")
pipeline = DDPMPipeline.from_pretrained("painter").to(device)
pipeline.unet.register_forward_hook(lambda module, *_: record.step(module))
generator = torch.Generator(device).manual_seed(0)
images = pipeline(num_inference_steps=6, generator=generator, output_type="np").images
record.results(losses=losses, images=images)

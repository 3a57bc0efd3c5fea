import record
import torch
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, global_max_pool


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [GCNConv(8, 16), GATConv(16, 8, heads=2), SAGEConv(16, 3)]
        )

    def forward(self, graphs):
        x = graphs.x
        for layer in self.layers:
            x = layer(x.tanh(), graphs.edge_index)
        return global_max_pool(x, graphs.batch)


seed_everything(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
dataset = FakeDataset(24, avg_num_nodes=12, avg_degree=3, num_channels=8, num_classes=3)
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

losses = []
for graphs in DataLoader(dataset, batch_size=4, shuffle=True):
    record.step(model)
    graphs = graphs.to(device)
    loss = torch.nn.functional.cross_entropy(model(graphs), graphs.y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.detach())
record.results(losses=losses, weights=model.state_dict())

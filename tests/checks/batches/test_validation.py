import torch
import torch.nn.functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, random_split

from tests.checks.programs import C, D, N, bug, cut_short, epochs, healthy, table, validate


def validated(training, *validations):
    def after(model):
        for validation in validations:
            validate(model, DataLoader(validation, N))

    return epochs(DataLoader(training, N, shuffle=True), 2, after=after)


class Noisy(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * torch.randn(D), y


@bug("validation-overlap", says="12 had been trained on")
def test_a_training_loader_of_the_whole_augmented_set(bug):
    data = Noisy(table(30))
    training, validation = random_split(data, [18, 12])
    return validated(data if bug else training, validation)


@bug("validation-overlap", says="6 had been trained on")
def test_slices_that_overlap(bug):
    data = table(36)
    return validated(TensorDataset(*data[:24]), TensorDataset(*data[18 if bug else 24 :]))


@healthy
def test_a_part_of_the_training_set_beside_a_validation():
    return validated(data := table(), Subset(data, range(12)), table(12, seed=2))


@healthy
def test_a_part_of_the_training_set_beside_tensors_that_are_held_out():
    data, (x, y) = table(), table(12, seed=2).tensors

    @torch.no_grad()
    def after(model):
        validate(model, DataLoader(Subset(data, range(12)), N))
        F.cross_entropy(model(x), y)

    return epochs(DataLoader(data, N), after=after)


@healthy
def test_the_training_set_is_scored():
    return validated(table(), table())


@healthy
def test_a_few_duplicates():
    return validated(data := table(), ConcatDataset([table(56, seed=2), Subset(data, range(4))]))


@healthy
def test_a_task_with_few_possible_samples():
    def draw(size):
        classes = torch.randint(D, (size,))
        return TensorDataset(torch.eye(D)[classes], classes % C)

    return validated(draw(48), draw(N))


@healthy
def test_cross_validation():
    folds = random_split(table(36), [12] * 3)
    for held_out in folds:
        model = validated(ConcatDataset([fold for fold in folds if fold is not held_out]), held_out)
    return model


@healthy
def test_features_of_the_training_set():
    data = table()

    @torch.no_grad()
    def after(model):
        torch.cat([model(x) for x, _ in DataLoader(Subset(data, range(12)), N)])

    return epochs(DataLoader(data, N), after=after)


def scaled(factor):
    x, y = table(12, seed=2).tensors
    return validated(table(), TensorDataset(factor * x, y))


@bug("eval-input-scale", says="root mean square")
def test_a_validation_that_is_not_divided_by_255(bug):
    return scaled(255 if bug else 1)


@healthy
def test_louder_validation():
    return scaled(8)


def test_the_steps_that_reach_a_validation_are_given():
    report = cut_short(lambda: validated(table(10 * N), table(seed=2)), 4)
    assert "--steps 20 " in report.not_checked["validation-overlap"]

import torch


def allow_tf32(convolution, matmul):
    names = {True: "tf32", False: "ieee"}
    torch.backends.cudnn.conv.fp32_precision = names[convolution]
    torch.backends.cudnn.rnn.fp32_precision = names[convolution]
    torch.backends.cuda.matmul.fp32_precision = names[matmul]

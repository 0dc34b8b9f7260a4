"""Translates a kernel's PTX to C. An instruction that it does not know is an error, so add it here."""

import re

EXPRESSIONS = {
    "mov": "{0}",
    "cvta": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mad": "{0} * {1} + {2}",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "neg": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "abs.f32": "fabsf({0})",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "bfe.u32": "({0} >> {1}) & low_bits({2})",
    "bfe.u64": "({0} >> {1}) & low_bits({2})",
    "prmt.b32": "permute_bytes({0}, {1}, {2})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "max.f32": "fmaxf({0}, {1})",
    "min.f32": "fminf({0}, {1})",
    "mul.wide.s32": "(int64_t){0} * {1}",
    "mul.wide.u32": "(uint64_t){0} * {1}",
    "mad.wide.u32": "(uint64_t){0} * {1} + {2}",
    "rsqrt": "1 / sqrtf({0})",
    "lg2": "log2f({0})",
    "fma.rn.f32": "fmaf({0}, {1}, {2})",
    "fma.rm.f32": "fma_down({0}, {1}, {2})",
    "rcp": "1 / {0}",
    "sqrt": "sqrtf({0})",
    "ex2": "exp2f({0})",
    "sin": "sinf({0})",
    "cos": "cosf({0})",
    "cvt": "{0}",
    "cvt.rni.f32.f32": "rintf({0})",
    "cvt.sat.f32.f32": "fminf(fmaxf({0}, 0), 1)",
}
COMPARISONS = {"eq": "{0} == {1}", "ne": "{0} < {1} || {0} > {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"}
COMPARISONS |= {"gt": "{0} > {1}", "ge": "{0} >= {1}", "geu": "!({0} < {1})", "leu": "!({0} > {1})"}
COMPARISONS |= {"gtu": "!({0} <= {1})", "ltu": "!({0} >= {1})", "neu": "{0} != {1}"}


def c_type(kind):
    return {"f32": "float", "pred": "uint8_t"}.get(kind) or f"{'u' * (kind[0] != 's')}int{kind[1:]}_t"


class Translation:
    def __init__(self, ptx):
        self.registers = {}
        self.waits = 0
        self.shared_bytes = 0
        self.symbols = {"%tid.x": "thread->tid", "%laneid": "(thread->tid % 32)"}
        for name in ("ctaid", "nctaid"):
            self.symbols |= {f"%{name}.{axis}": f"block->{name}[{at}]" for at, axis in enumerate("xyz")}
        for alignment, name, size in re.findall(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]", ptx):
            # No better aligned than it asks for, so that a missing alignment shows.
            start = -(-self.shared_bytes // 64) * 64 + int(alignment)
            self.symbols[name] = str(start)
            self.shared_bytes = start + int(size)
        self.tables = re.findall(r"\.global \.align \d+ \.b8 (\w+)\[(\d+)\] = (\{.*?\})", ptx)
        self.symbols |= {name: f"(block->tag | (uint64_t){name})" for name, _, _ in self.tables}
        if "dynamic_shared" in ptx:
            self.shared_bytes = -(-self.shared_bytes // 1024) * 1024
            self.symbols["dynamic_shared"] = str(self.shared_bytes)
        self.parameters = {name: int(bits) // 8 for bits, name in re.findall(r"\.param \.\w(\d+) (\w+)", ptx)}

    def bits(self, operand):
        if operand in self.symbols:
            return self.symbols[operand]
        if operand.startswith("%") or operand.isalpha():  # inline PTX has registers of its own
            return f"r[{self.registers.setdefault(operand, len(self.registers))}]"
        return (
            operand.replace("0f", "0x", 1) if operand.startswith("0f") else f"({int(operand, 0) % 2**64}ull)"
        )

    def get(self, kind, operand):
        return f"as_float({self.bits(operand)})" if kind == "f32" else f"({c_type(kind)}){self.bits(operand)}"

    def put(self, kind, operand, value):
        value = {"f32": f"as_bits({value})", "pred": f"({value}) & 1"}.get(kind, f"({c_type(kind)})({value})")
        return f"{self.bits(operand)} = {value};"

    def pointer(self, parts, operand, count):
        kind = parts[-1]
        base, _, offset = operand.strip("[]").partition("+")
        if "param" in parts:
            return f"({c_type(kind)} *)&block->parameters[{list(self.parameters).index(base)}]"
        place = f"block, {self.bits(base)} + {offset or 0}, {count * int(kind[1:]) // 8}"
        address = f"in_shared({place})" if "shared" in parts else f"in_global({place})"
        return f"({c_type(kind)} *){address}"

    def wait(self, reason):
        self.waits += 1
        return f"thread->resume = {self.waits}; return {reason}; case {self.waits}:;"

    def together(self, reason, results, offers):
        """An instruction of the whole warp, which the driver carries out."""
        before = "".join(f"thread->offered[{at}] = {offer};" for at, offer in enumerate(offers))
        after = "".join(f"{self.bits(each)} = thread->received[{at}];" for at, each in enumerate(results))
        return before + self.wait(reason) + after

    def packing(self, kind, operands, is_unpacking):
        half = int(kind[1:]) // 2
        if is_unpacking:
            whole = self.bits(operands[2])
            return self.put(f"b{half}", operands[0], whole) + self.put(
                f"b{half}", operands[1], f"{whole} >> {half}"
            )
        low, high = (self.get(f"b{half}", each) for each in operands[1:])
        return self.put(kind, operands[0], f"(uint64_t){high} << {half} | {low}")

    def on_barrier(self, parts, operands):
        if "try_wait" in parts:  # it waits here, so the loop around it ends at once
            result, address, parity = map(self.bits, operands)
            phase = f"((Barrier *)in_shared(block, {address}, 8))->phase"
            return f"while ({phase} == ({parity} & 1)) {{ {self.wait('POLLING')} }} {result} = 1;"
        address, *counts = map(self.bits, operands)
        if "init" in parts:
            return f"*(Barrier *)in_shared(block, {address}, 8) = (Barrier){{0, {counts[0]}, {counts[0]}}};"
        return f"update_barrier(block, {address}, 1, {counts[0] if counts else 0});"

    def box(self, parts, operands):
        given = list(map(self.bits, operands))
        if "bulk_group" in parts:
            return f"move_box(block, {given[3]}, {', '.join(given[:3])}, 0);"
        return f"update_barrier(block, {given[4]}, 0, -move_box(block, {', '.join(given[:4])}, 1));"

    def wgmma(self, operands):
        *sums, a, b, adds, scale_a, scale_b, transpose_a, transpose_b = operands
        assert adds == scale_a == scale_b == "1"
        matrices = f"{self.bits(a)}, {self.bits(b)}, {transpose_a}, {transpose_b}"
        return "".join(
            self.put(
                "f32", each, f"{self.get('f32', each)} + term_of_wgmma(block, thread->tid, {at}, {matrices})"
            )
            for at, each in enumerate(sums)
        )

    def statement(self, opcode, operands, text):
        parts = opcode.split(".")
        name = parts[0]
        kind = parts[-1]
        match name:
            case "ret":
                return "return DONE;"
            case "bra":
                return f"goto {operands[0].lstrip('$')};"
            case "fence" | "prefetch":
                return ""
            case "bar" if "warp" in parts:
                return self.wait("AT_WARP_BARRIER")
            case "redux" if kind == "s32":
                return self.together(f"AT_{parts[2].upper()}", operands[:1], [self.bits(operands[1])])
            case "shfl" if opcode == "shfl.sync.idx.b32" and operands[2] == "0":
                return self.together("AT_BROADCAST", operands[:1], [self.bits(operands[1])])
            case "stmatrix" if "x4" in parts:
                row = f"(char *){self.pointer(parts, operands[0], 8)} - block->shared"
                return self.together("AT_STORED_MATRICES", [], [row, *map(self.bits, operands[1:])])
            case "mbarrier":
                return self.on_barrier(parts, [each.strip("[]") for each in operands if each != "_"])
            case "wgmma":
                return self.wgmma(operands) if "mma_async" in parts else ""
            case "cp" if "bulk" in parts:
                return (
                    self.box(parts, [each.strip("[]") for each in operands if each != "]"])
                    if "tensor" in parts
                    else ""
                )
            case "mov" if len(operands) == 3:
                return self.packing(kind, operands, is_unpacking=text.split()[1].startswith("{"))
            case "cvt" if opcode == "cvt.f32.f16":
                return self.put("f32", operands[0], f"from_f16({self.bits(operands[1])})")
            case "bar":
                return self.wait("AT_BARRIER")
            case "shfl" if opcode == "shfl.sync.bfly.b32":
                return self.together("AT_SHUFFLE", operands[0].split("|")[:1], map(self.bits, operands[1:3]))
            case "ldmatrix" if "x4" in parts:
                row = f"(char *){self.pointer(parts, operands[4], 8)} - block->shared"
                return self.together(
                    "AT_TRANSPOSED" if "trans" in parts else "AT_MATRICES", operands[:4], [row]
                )
            case "mma" if opcode == "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32":
                return self.together("AT_MMA", operands[:4], map(self.bits, operands[4:]))
            case "cp" if "commit_group" in parts:
                return "thread->groups++;"
            case "cp" if "wait_group" in parts:
                return f"finish_copies(thread, {operands[0]});"
            case "cp":
                filled = int(operands[2])
                target = self.pointer(["shared", "s8"], operands[0], filled)
                source = self.pointer(["s8"], operands[1], filled)
                size = self.get("u32", operands[-1])
                return f"start_copy(thread, (char *){target}, (char *){source}, {size}, {filled});"
            case "cvt" if opcode in ("cvt.rn.bf16x2.f32", "cvt.rn.f16x2.f32"):
                high, low = (f"to_{parts[2][:-2]}({self.get(kind, each)})" for each in operands[1:])
                return self.put("b32", operands[0], f"{high} << 16 | {low}")
            case "ld":
                start = f"{c_type(kind)} *p = {self.pointer(parts, operands[-1], len(operands) - 1)};"
                return start + "".join(
                    self.put(kind, each, f"p[{at}]") for at, each in enumerate(operands[:-1])
                )
            case "st":
                start = f"{c_type(kind)} *p = {self.pointer(parts, operands[0], len(operands) - 1)};"
                return start + "".join(f"p[{at}] = {self.get(kind, x)};" for at, x in enumerate(operands[1:]))
            case "atom" if "add" in parts:
                return f"*{self.pointer(parts, operands[1], 1)} += {self.get(kind, operands[2])};"
        sources = [self.get(kind, operand) for operand in operands[1:]]
        if opcode == "mad.wide.u32":
            sources[2] = self.get("u64", operands[3])
        if name == "setp":
            return self.put("pred", operands[0], COMPARISONS[parts[1]].format(*sources))
        if name == "selp":
            return self.put(kind, operands[0], f"{self.bits(operands[3])} ? {sources[0]} : {sources[1]}")
        if "hi" in parts or ("wide" in parts and opcode not in EXPRESSIONS):
            raise NotImplementedError(opcode)
        result = parts[-2] if name == "cvt" else kind.replace("32", "64") if "wide" in parts else kind
        return self.put(result, operands[0], (EXPRESSIONS.get(opcode) or EXPRESSIONS[name]).format(*sources))


def translate(ptx):
    translation = Translation(ptx)
    lines = []
    body = re.sub(r"//.*|\.pragma.*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    # Only the wait for a barrier's phase has a label of its own.
    body = body.replace("again: ", "").replace("@!p bra again;", "")
    for line in re.findall(r"\$\w+:|[@.a-z][^;]*;", body):
        if line.endswith(":"):
            lines.append(f"{line.lstrip('$')};")
        elif not line.startswith("."):
            words = re.findall(r"[^\s,{};]+", line)
            guard = words.pop(0) if line.startswith("@") else None
            condition = f"if ({'!' * ('!' in guard)}{translation.bits(guard.lstrip('@!'))})" if guard else ""
            lines.append(f"{condition} {{ {translation.statement(words[0], words[1:], line)} }}")
    sizes = translation.parameters.values()
    threads = re.search(r"\.maxntid (\d+)", ptx)[1]
    return "\n".join(
        [
            '#include "emulator.h"',
            *("static _Alignas(16) uint8_t {}[{}] = {};".format(*each) for each in translation.tables),
            "static int run(Block *block, Thread *thread) {",
            "uint64_t *restrict r = thread->registers; switch (thread->resume) { case 0:;",
            *lines,
            "} return DONE; }",
            f"Kernel kernel = {{{len(translation.registers)}, {threads}, {translation.shared_bytes}, "
            f"{len(sizes)}, "
            f"{{{', '.join(map(str, sizes))}}}, run}};",
        ]
    )

package volume

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Sizes, in bytes.
const (
	MiB          = 1 << 20
	DefaultBytes = 1 << 30 // of a volume that is asked for without a size
	// MaxBytes is beyond any disk, and leaves room to round and add without overflow.
	MaxBytes = 1 << 60
)

// Human returns a size as people read it.
func Human(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// ParseSize reads a size as people type it.
func ParseSize(text string) (int64, error) {
	// The parser drops commas, which would turn 1,5G into 15G.
	if strings.Contains(text, ",") {
		return 0, errors.New("write it without commas, as in 1.5GiB")
	}
	bytes, err := humanize.ParseBytes(strings.TrimSpace(text))
	if err != nil || bytes == 0 || bytes > math.MaxInt64 {
		return 0, errors.New("give a size above 0 and below 8EiB, as in 500MB or 10GiB")
	}
	return int64(bytes), nil
}

// ParseSizeWithUnit is ParseSize, but asks for the unit of a number that is too small to be meant as bytes.
func ParseSizeWithUnit(text string) (int64, error) {
	if number, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && number > 0 && number < MiB {
		return 0, fmt.Errorf("which unit do you mean? Write %[1]vMiB or %[1]vGiB, or %[1]vB for bytes", number)
	}
	return ParseSize(text)
}

// CheckRange refuses a size that no volume can have.
func CheckRange(r Range) error {
	switch {
	case r.Min < 0 || r.Max < 0:
		return ErrInvalid.Errorf("the capacity range %d to %d is negative: give sizes in bytes, or 0 for no bound", r.Min, r.Max)
	case r.Max > 0 && r.Min > r.Max:
		return ErrOutOfRange.Errorf("the required size, %d bytes, is above the limit, %d bytes: lower the one or raise the other", r.Min, r.Max)
	case r.Min > MaxBytes:
		return ErrOutOfRange.Errorf("the required size, %d bytes, is above the greatest, %s: ask for less", r.Min, Human(MaxBytes))
	}
	return nil
}

// Bounds returns the capacities for a plugin: never zero, and whole MiB where the limit allows, because
// published plugins reject the one and round down to the other.
func Bounds(r Range, fallback int64) state.Bounds {
	least := r.Min
	if least == 0 {
		least = fallback
		if r.Max > 0 && r.Max < least {
			least = r.Max
			if least > MiB {
				least -= least % MiB
			}
		}
	}
	if whole := (least + MiB - 1) / MiB * MiB; r.Max == 0 || whole <= r.Max {
		least = whole
	}
	return state.Bounds{Min: least, Max: max(least, r.Max), Limit: r.Max}
}

// Granted returns the size to record for a plugin's answer. before is its previous answer, if it was to grow.
func Granted(answered, before int64, asked state.Bounds) (int64, error) {
	switch {
	case answered == 0:
		return asked.Min, nil
	case answered >= asked.Min && asked.Limit > 0:
		return min(answered, asked.Limit), nil
	case answered >= asked.Min:
		return min(answered, MaxBytes), nil
	case answered <= before:
		return 0, ErrOutOfRange.Errorf("the plugin reported success but left it at %d bytes, where %d were asked for: it may be unable to grow volumes", answered, asked.Min)
	case answered < asked.Min-asked.Min/10: // Up to a tenth is a filesystem's overhead.
		return 0, fmt.Errorf("the plugin made it %d bytes, where %d were asked for: fix the plugin", answered, asked.Min)
	}
	return asked.Min, nil
}

// Widen raises the capacities for a plugin to the size that its plan names.
func Widen(b state.Bounds, plan Plan) state.Bounds {
	b.Min = max(b.Min, plan.Bytes)
	b.Max = max(b.Max, b.Min)
	return b
}

// Resize gives a record the size that its plugin has answered with. before is as for Granted.
func Resize(rec *state.Volume, answered, before int64, asked state.Bounds, plan Plan) error {
	bytes, err := Granted(answered, before, asked)
	if err != nil {
		return err
	}
	rec.Bytes, rec.Asked, rec.Answered, rec.Enforced = bytes, asked, answered, plan.Enforced || answered > 0
	return nil
}

// Excess returns what to add to the limit of a volume of a size, whose data was charged with so much at its source and
// uses so much here. Any copy differs a little in its metadata, which is passed over unless the volume is nearly full.
func Excess(size, charged, used int64) int64 {
	if excess := used - charged; excess > max(0, min(MiB, (size-charged)/2)) {
		return excess
	}
	return 0
}

package hostvol

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

const (
	mebibyte     = 1 << 20
	defaultBytes = 1 << 30
	// maxBytes is beyond any disk, and leaves room to round and add without overflow.
	maxBytes = 1 << 60
)

func human(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func (r Range) check() error {
	switch {
	case r.Min < 0 || r.Max < 0:
		return ErrInvalid.Errorf("the capacity range %d to %d is negative: give sizes in bytes, or 0 for no bound", r.Min, r.Max)
	case r.Max > 0 && r.Min > r.Max:
		return ErrOutOfRange.Errorf("the required size, %d bytes, is above the limit, %d bytes: lower the one or raise the other", r.Min, r.Max)
	case r.Min > maxBytes:
		return ErrOutOfRange.Errorf("the required size, %d bytes, is above the greatest, %s: ask for less", r.Min, human(maxBytes))
	}
	return nil
}

// bounds returns the capacities for a plugin: never zero, and whole MiB where the limit allows, because
// published plugins reject the one and round down to the other.
func (r Range) bounds(fallback int64) state.Bounds {
	least := r.Min
	if least == 0 {
		least = fallback
		if r.Max > 0 && r.Max < least {
			least = r.Max
			if least > mebibyte {
				least -= least % mebibyte
			}
		}
	}
	if whole := (least + mebibyte - 1) / mebibyte * mebibyte; r.Max == 0 || whole <= r.Max {
		least = whole
	}
	return state.Bounds{Min: least, Max: max(least, r.Max), Limit: r.Max}
}

// granted returns the size to record for a plugin's answer. before is its previous answer, if it was to grow.
func granted(answered, before int64, asked state.Bounds) (int64, error) {
	switch {
	case answered == 0:
		return asked.Min, nil
	case answered >= asked.Min && asked.Limit > 0:
		return min(answered, asked.Limit), nil
	case answered >= asked.Min:
		return min(answered, maxBytes), nil
	case answered <= before:
		return 0, ErrOutOfRange.Errorf("the plugin reported success but left it at %d bytes, where %d were asked for: it may be unable to grow volumes", answered, asked.Min)
	case answered < asked.Min-asked.Min/10: // Up to a tenth is a filesystem's overhead.
		return 0, fmt.Errorf("the plugin made it %d bytes, where %d were asked for: mend the plugin", answered, asked.Min)
	}
	return asked.Min, nil
}

package volume

import "testing"

func TestExcess(t *testing.T) {
	const size = 64 * MiB
	for name, c := range map[string]struct{ charged, used, want int64 }{
		"the same":                    {20 * MiB, 20 * MiB, 0},
		"smaller here":                {20 * MiB, 5 * MiB, 0},
		"other metadata":              {20 * MiB, 20*MiB + 65536, 0},
		"other metadata, nearly full": {size - 65536, size, 65536},
		"shared blocks written out":   {20 * MiB, 120 * MiB, 100 * MiB},
		"over its size at the source": {70 * MiB, 69 * MiB, 0},
	} {
		if got := Excess(size, c.charged, c.used); got != c.want {
			t.Errorf("%s: the excess is %d, want %d", name, got, c.want)
		}
	}
}

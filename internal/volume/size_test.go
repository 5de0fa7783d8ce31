package volume

import (
	"testing"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

func TestPluginsAreGivenWholeMebibytesWhereTheLimitAllows(t *testing.T) {
	for asked, want := range map[Range]state.Bounds{
		{}:                             {Min: 1 << 30, Max: 1 << 30},
		{Min: 1}:                       {Min: 1 << 20, Max: 1 << 20},
		{Min: 1, Max: 3 << 20}:         {Min: 1 << 20, Max: 3 << 20, Limit: 3 << 20},
		{Min: 1000, Max: 2000}:         {Min: 1000, Max: 2000, Limit: 2000},
		{Max: 5<<20 + 7}:               {Min: 5 << 20, Max: 5<<20 + 7, Limit: 5<<20 + 7},
		{Max: 4 << 30}:                 {Min: 1 << 30, Max: 4 << 30, Limit: 4 << 30},
		{Min: 1<<20 + 1, Max: 1 << 62}: {Min: 2 << 20, Max: 1 << 62, Limit: 1 << 62},
	} {
		if got := Bounds(asked, DefaultBytes); got != want {
			t.Errorf("%+v gave %+v, want %+v", asked, got, want)
		}
	}
}

func FuzzTheRecordedSizeLiesInTheRange(f *testing.F) {
	f.Add(int64(1), int64(0), int64(0))
	f.Add(int64(0), int64(1), int64(1<<63-1))
	f.Add(int64(1<<60), int64(1<<63-1), int64(1<<60-1))
	f.Fuzz(func(t *testing.T, least, limit, answered int64) {
		asked := Range{least, limit}
		if CheckRange(asked) != nil || answered < 0 {
			return
		}
		got, err := Granted(answered, 0, Bounds(asked, DefaultBytes))
		if err == nil && (got <= 0 || got < least || limit > 0 && got > limit) {
			t.Errorf("an answer of %d to %+v is recorded as %d", answered, asked, got)
		}
	})
}

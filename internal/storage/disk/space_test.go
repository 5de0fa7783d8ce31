package disk

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/watchdog"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

func TestHowMuchADiskPromises(t *testing.T) {
	const mib = volume.MiB
	for name, c := range map[string]struct {
		policy               Policy
		free, promised, want int64
		thick                bool
	}{
		"empty":                        {Policy{Overcommit: 1}, 1000, 0, 1000, false},
		"less its reserve":             {Policy{1, Reserve{Bytes: 50 * mib, Fraction: 0.1}}, 1000, 0, 900, false},
		"promised, and not yet used":   {Policy{Overcommit: 1}, 1000, 700, 300, false},
		"filled by others":             {Policy{Overcommit: 1}, 200, 0, 200, false},
		"overcommitted":                {Policy{Overcommit: 2}, 1000, 700, 1300, false},
		"overcommitted, for thick":     {Policy{Overcommit: 2}, 1000, 700, 1000, true},
		"undercommitted":               {Policy{Overcommit: 0.5}, 400, 0, 400, false},
		"below its reserve":            {Policy{1, Reserve{Bytes: 50 * mib}}, 40, 0, 0, false},
		"more is promised than it has": {Policy{Overcommit: 1}, 1000, 2000, 0, false},
	} {
		d := newMarkedDisk(t, c.policy)
		d.set.Account(d.Name, c.promised*mib)
		s := Space{Disk: d, total: 1000 * mib, free: c.free * mib}
		if err := s.Fits(c.want*mib+1, c.thick); !errors.Is(err, volume.ErrNoRoom) {
			t.Errorf("%s: more than %d MiB gave %v", name, c.want, err)
		}
		if err := s.Promise(c.want*mib, c.thick); err != nil || d.reserved != (c.promised+c.want)*mib {
			t.Errorf("%s: %d MiB gave %v, and %d bytes are promised", name, c.want, err, d.reserved)
		}
	}
}

func TestADiskThatTakesNoWritesHoldsFewThreadsAndIsReported(t *testing.T) {
	d := newMarkedDisk(t, Policy{Overcommit: 1})
	d.probes.guard = new(watchdog.Guard)
	synctest.Test(t, func(t *testing.T) {
		d.writes.slots = make(chan struct{}, mostWrites) // A channel from outside would stop the test's clock.
		var begun atomic.Int32
		thaw := make(chan struct{})
		for range 10 * mostWrites {
			go func() {
				_ = d.Write(t.Context(), func() error {
					begun.Add(1)
					<-thaw
					return nil
				})
			}()
		}
		if time.Sleep(stallTime); begun.Load() != mostWrites || d.Problem() != nil {
			t.Errorf("%d writes have begun, and the problem is %v", begun.Load(), d.Problem())
		}
		time.Sleep(time.Second)
		if p := d.Problem(); p == nil || p.Reason != volume.DiskHung || d.Usable(watchdog.ShortWait) != nil {
			t.Errorf("the problem is %v, and mounts get %v", p, d.Usable(watchdog.ShortWait))
		}
		close(thaw)
		if synctest.Wait(); d.Problem() != nil {
			t.Errorf("afterwards the problem is %v", d.Problem())
		}
	})
}

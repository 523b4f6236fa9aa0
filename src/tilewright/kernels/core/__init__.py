"""What every kernel of the library uses: launches, addressing, epilogues, and facts of the device."""
